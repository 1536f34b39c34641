"""`make bench`: speed comparisons between segbridge and baseline implementations."""
