"""Scoring several answers together, with any other methods, as `run` and every server do."""
