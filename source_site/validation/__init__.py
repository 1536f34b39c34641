"""Splitting the source cohort for validation and for the membership inference audit."""
