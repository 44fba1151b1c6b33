"""The penalties on the parameters."""
