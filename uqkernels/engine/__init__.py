"""The decode loop, and what it runs on. None of it knows a model library.

`cache.py` holds the keys, and `rows.py` says what the rows of one pass see of them. `layers.py` runs those rows through
fused layers, `graphs.py` replays a pass from a CUDA graph, and `loop.py` goes from one step to the next.
"""
