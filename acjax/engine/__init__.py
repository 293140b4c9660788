"""Runs any algorithm on many chains, on a CPU or a GPU."""
