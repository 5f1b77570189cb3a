"""A transformers model on the decode loop of `engine/`.

`handover.py` lets `generate()` read a prompt, and then takes over. `runner.py` runs steps and side passes, through the
fused stack or the model's own layers. `steering.py` drives `generate()` itself, for what the loop does not know.
"""
