"""Models in memory, their file format, and a site's model store."""
