"""The signed file that carries a model from one site to another."""
