"""The command line interface. It imports JAX only when a command runs."""
