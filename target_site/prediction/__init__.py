"""`target predict`: inference, and the management of its output directory."""
