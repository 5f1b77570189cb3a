"""The parts of the plugin for vLLM's HTTP server, which `endpoint.py` puts together."""
