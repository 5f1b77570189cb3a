"""Loading a model, preparing its inputs, and finding the parts of it that scoring needs."""
