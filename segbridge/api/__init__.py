"""The Python API. Each function corresponds to one command, and imports its implementation only when called."""
