"""An answer as HTML: its claims coloured, and the photo lighting up for the claim under the pointer.

`render.py` writes the markup from the templates in `assets/`, `spotlight.py` turns a claim's attention into the shade
over its photos, and `api.py` has `uq.show`. All text is cut and escaped in Python. The script in the page only
switches classes, so it never handles an offset or a model's words.
"""
