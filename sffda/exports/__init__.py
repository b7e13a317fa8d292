"""Forms of a model that run without our code. Each is written, then loaded again as its users would."""
