"""From a trace to scored answers: VAUQ, calibration, and the doubt of each claim and field."""
