"""Supervised training at the source site, from a labeled dataset to a stored model."""
