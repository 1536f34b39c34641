"""Resampling, intensity normalization and the cache of preprocessed cases."""
