"""The transformers engine, which runs side passes through a model's own decoder."""
