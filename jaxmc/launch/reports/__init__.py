"""The findings of a run, as text, tables and plots."""
