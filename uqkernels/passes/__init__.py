"""The side pass: all the work that follows generation, as segments that go through the decoder together.

`segments.py` says what a segment is and what an engine must offer. `planning.py` makes the segments for each job,
and `packing.py` lays them end to end for `ops.packed_attention`. None of it knows a model library.
"""
