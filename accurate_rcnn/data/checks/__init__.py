"""A data set's problems and summary."""
