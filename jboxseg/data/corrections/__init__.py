"""Corrections of the output of `label`: found by comparison, stored as edits, and applied to the data set."""
