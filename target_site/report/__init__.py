"""The files that `predict` writes for a reviewer: an HTML page, a CSV file and label tables."""
