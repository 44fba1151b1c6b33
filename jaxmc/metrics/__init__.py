"""Metrics of held-out scores, with certified ends and sampling intervals."""
