"""Answering and scoring a data set, into a results file that can be resumed."""
