"""The ways to settle a question about removed rows."""
