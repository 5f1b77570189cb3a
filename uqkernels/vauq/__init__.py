"""VAUQ: an answer's entropy, less what the image tokens that it attended to did to lower it."""
