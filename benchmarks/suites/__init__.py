"""The functions that run the cases. Each returns a row of the table."""
