"""The training loop, and the encoding and caching that feed it."""
