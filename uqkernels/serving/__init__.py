"""An OpenAI-compatible server with a score on every response. It needs the `serve` extra."""
