"""Making a model answer in JSON of a given shape. `docs/receipts.md` is the guide.

`shape.py` checks field names or a JSON Schema and words the question, without importing torch. `constraint.py` is
the logits processor that keeps `generate` to that shape.
"""
