"""Benchmarks of `target serve`: drift detection, fault tolerance, and cost as the site grows."""
