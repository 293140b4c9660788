"""The interface for defining an algorithm, and the built-in algorithms."""
