"""Pure functions of one chain."""
