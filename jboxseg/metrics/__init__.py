"""Scores, from exact counts summed on the host."""
