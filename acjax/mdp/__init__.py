"""The MDP class, its validation, the built-in families and the file readers."""
