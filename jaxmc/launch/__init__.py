"""The command line, `python -m jaxmc.launch`. It has no Python interface."""
