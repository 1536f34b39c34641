"""The adaptation methods, one module each, and their numerical helpers."""
