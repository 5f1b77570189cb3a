"""OpenAI's Responses API, as a translation to and from the chat route. Every engine's server uses it."""
