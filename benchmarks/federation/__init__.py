"""Accuracy and cost of federated training."""
