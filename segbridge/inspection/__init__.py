"""The read-only commands: `check`, `analyse compare` and `doctor`."""
