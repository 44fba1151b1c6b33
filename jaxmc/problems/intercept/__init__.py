"""Rows with a free intercept: one that is not penalised. docs/intercept.md has the proofs."""
