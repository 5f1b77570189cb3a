"""Watching one `generate()` call, and keeping what scoring needs from it."""
