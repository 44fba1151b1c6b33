"""What prediction needs."""
