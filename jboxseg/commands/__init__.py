"""One module for each command, and their shared output checks."""
