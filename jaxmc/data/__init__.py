"""Host side: reading data sets, scaling them, and model files."""
