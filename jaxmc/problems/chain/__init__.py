"""Label sequences, whose labellings are never listed. docs/chains.md describes them."""
