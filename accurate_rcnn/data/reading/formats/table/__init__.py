"""CSV: the columns of a table, and the boxes in its rows."""
