"""Stages for `Removals`, which give balls of parameters to a reader."""
