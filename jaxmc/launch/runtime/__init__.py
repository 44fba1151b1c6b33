"""Where a run happens: its devices and processes, its workdir, and the compilation cache."""
