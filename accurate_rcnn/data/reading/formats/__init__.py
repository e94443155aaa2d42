"""One reader for each annotation format, and `dispatch.py`, which chooses it for each file."""
