"""Self-contained pages: `report.html` about a model on a data set, and all pages' templates."""
