"""`audit` and `compare`: likely errors in the labels, and real differences between runs."""
