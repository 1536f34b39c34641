"""The figures with which the two papers analyze an adaptation."""
