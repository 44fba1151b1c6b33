"""What a run found, as text, tables and plots."""
