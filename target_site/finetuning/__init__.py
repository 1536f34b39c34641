"""Choosing the cases to correct, importing their corrections, and fine-tuning a model on them."""
