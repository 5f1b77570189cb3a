"""The worker's half of scoring: running one side pass through vLLM's model. `runner.py` is the way in."""
