"""The stages for maximum entropy."""
