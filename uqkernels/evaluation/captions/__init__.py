"""Measuring captions: invented objects, and image-caption matching."""
