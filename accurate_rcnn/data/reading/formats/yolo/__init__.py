"""YOLO: the rows of its text files, their column layout, and `data.yaml`."""
