"""Beams and samples that continue one shared prompt."""
