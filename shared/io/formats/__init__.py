"""Volume file formats that are identified by their suffix, one module for each."""
