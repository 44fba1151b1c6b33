# The script in there imports the release's own modules.
collect_ignore = ["fixtures"]
