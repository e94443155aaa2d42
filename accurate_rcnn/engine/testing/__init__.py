"""Running a model on test sets."""
