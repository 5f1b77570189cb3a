"""Comparing methods on a results file, and fitting a calibration to it."""
