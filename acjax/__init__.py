"""How closely a stochastic actor-critic algorithm follows its limit ODE.

The names in `__init__.pyi` are imported on first use, since importing JAX takes seconds.
"""

import lazy_loader

__version__ = "0.1.3"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
