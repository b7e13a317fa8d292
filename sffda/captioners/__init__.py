"""Models that describe images, here or behind a server."""
