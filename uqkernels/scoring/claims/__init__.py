"""Which pieces of an answer to doubt. `docs/claims.md` is the manual.

`mentions.py` finds the claims in a text, `probes.py` plans the segments that test them and turns the readings into
signals, and `doubt.py` turns signals into a doubt. None of it knows a model library, so any engine can serve it.
"""
