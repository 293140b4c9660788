"""Closed forms that hold for the algorithms of one paper."""
