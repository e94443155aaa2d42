"""Label Studio: the tasks of its exports, and the shape and class of each region."""
