"""Data types that cross package boundaries."""
