"""Array types that several packages share. Shapes are written with jaxtyping, as in `Float[Array, "state action"]`."""

from typing import Annotated

import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike

type AnyArray = Array | np.ndarray  # a pytree's leaves are NumPy arrays on the host, and tracers under jit
type FloatScalar = Float[Array, ""] | float
type IntScalar = Int[Array, ""] | int
type Parameters = Float[AnyArray, " parameter"]  # every table, flattened and concatenated in order

# Traced code
type StateVector = Float[Array, " state"]
type StateMask = Bool[Array, " state"]
type StateMatrix = Float[Array, "state state"]
type PairArray = Float[Array, "state action"]
type OutcomeArray = Float[Array, "state action outcome"]

# Arguments of the exact solvers: NumPy or JAX arrays, or nested lists, which jaxtyping does not accept
type PolicyBatchLike = Annotated[ArrayLike, "*batch state action"]
type PairArrayLike = Annotated[ArrayLike, "state action"]

# Their results: NumPy arrays from a direct call, tracers under a JAX transformation
type StateResult = Float[AnyArray, "*batch state"]
type PairResult = Float[AnyArray, "*batch state action"]
