"""Measuring each method's time and memory."""
