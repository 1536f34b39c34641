"""The hospital without labels: fetch a model, adapt it, predict, and estimate quality."""
