"""The exception of the ODE solvers."""


class SolveError(ValueError):
    """An ODE could not be solved up to the requested time."""
