"""All that touches transformers' internals."""
