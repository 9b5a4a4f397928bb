"""The commands that set up, run and mend the service."""
