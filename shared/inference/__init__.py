"""Prediction of class probabilities and label maps from preprocessed images."""
