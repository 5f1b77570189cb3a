"""Data sets, labels, metrics and reports."""
