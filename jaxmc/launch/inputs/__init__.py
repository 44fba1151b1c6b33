"""From a config and its files to a checked job, before any solver is compiled."""
