"""The two solvers of label sequences."""
