"""Convex penalties Omega(f(x, .)) on a policy, temperature included. Each is a pytree.

They are not Equinox modules, which are frozen and flatten only declared fields: users assign to attributes
(`omega.temperature = 2`), and their subclasses set undeclared ones in `__init__`.
"""

from collections.abc import Callable, Hashable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float
from numpy.typing import ArrayLike

from acjax import checks
from acjax.array_types import AnyArray, FloatScalar, IntScalar, PairArray, StateVector
from acjax.code_hash import get_function_name, hash_jaxpr
from acjax.precision import float64_on_host

_MAX_ASCENT_STEPS = 1000
_POINTS_PER_CHORD = 33
_MAX_FLOATS = 4_000_000  # in all chords
_MIN_CHORDS, _MAX_CHORDS = 4, 128  # per state
_CONVEXITY_TOLERANCE = 1e-6  # admits a function that computes in float32
_MIN_PROBABILITY = 1e-9
_MAX_VALIDATED_KEYS = 4096
_validated_keys: set[tuple[Hashable, ...]] = set()  # of regularisers that passed `_validate_convexity`

type Row = Float[Array, " action"]
type PenaltyTerms = tuple[Float[Array, ""], Row]  # Omega and its gradient
type PenaltyFunction = Callable[[Row, IntScalar], FloatScalar]  # of (row, x)
type _AscentState = tuple[Array, Row, Array, Array]  # iteration, logits, damping, largest scaled gain
type _StaticData = tuple[PenaltyFunction | None, str]


def _compute_safe_log(row: Array) -> Array:
    """Return the logarithm, with 0 where `row` is 0, so that 0 log 0 = 0 and has a finite derivative."""
    return jnp.log(jnp.where(row > 0, row, 1))


class Regularizer:
    """The base of all regularisers. Call one as `omega(row, x)`, with `row` the policy in state x."""

    function: PenaltyFunction | None = None
    code_hash = ""  # of a user's code, as of the last `check`

    def __init__(self, temperature: float = 1.0) -> None:
        self.temperature = checks.validate_positive("temperature", temperature)

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node_class(cls)
        if "__call__" in vars(cls):
            raise ValueError(
                f"{cls.__name__} overrides __call__, but acjax evaluates a regulariser through terms(row, log_row, x). "
                "Override terms, or pass a function of (row, x)."
            )
        # An inherited closed form maximises the base class's terms.
        terms_class, greedy_class = (next(c for c in cls.__mro__ if name in vars(c)) for name in ("terms", "greedy"))
        if cls.__mro__.index(terms_class) < cls.__mro__.index(greedy_class):
            cls.greedy = Regularizer.greedy  # type: ignore[method-assign]

    @property
    def is_user_defined(self) -> bool:
        """Whether it runs a user's code: a function, or a subclass."""
        return type(self) not in (Entropy, KL, Tsallis)

    def __call__(self, row: Row, x: IntScalar = 0) -> Float[Array, ""]:
        return self.terms(row, _compute_safe_log(row), x)[0]

    def terms(self, row: Row, log_row: Row, x: IntScalar) -> PenaltyTerms:
        """Return Omega and its gradient. `log_row` is an argument because a softmax yields it with one logarithm."""
        raise NotImplementedError

    def greedy(self, q: Row, x: IntScalar = 0) -> Row:
        """Return the row that maximises <row, q> - Omega(row), by damped Newton steps on the logits, or NaN.

        Each action has a separate scale, so that a large penalty on one does not loosen the tolerance of the others.
        """
        q, finfo = lax.stop_gradient(q - q.max()), jnp.finfo(q.dtype)
        min_logit = np.asarray(0.25 * np.log(finfo.tiny), q.dtype)

        def compute_terms(logits: Row) -> PenaltyTerms:
            return self.terms(jax.nn.softmax(logits), jax.nn.log_softmax(logits), x)

        def compute_row(logits: Row) -> Row:
            return jnp.where(logits > min_logit, jax.nn.softmax(logits), 0)

        def compute_gains(logits: Row) -> Row:
            z = q - compute_terms(logits)[1]
            return z - compute_row(logits) @ z

        slope_scale = jnp.abs(compute_terms(jnp.linspace(0, 1, len(q), dtype=q.dtype))[1]).max()

        def apply_newton_step(state: _AscentState) -> _AscentState:
            iteration, logits, damping, _ = state
            row, (penalty, slope) = compute_row(logits), compute_terms(logits)
            magnitude = jnp.abs(q) + jnp.abs(slope)
            scales = magnitude + row @ magnitude + slope_scale + finfo.tiny
            gains = compute_gains(logits) / scales
            system = damping * jnp.eye(len(q)) - jax.jacfwd(compute_gains)(logits) / scales[:, None]
            step = jnp.linalg.solve(system, gains)
            # Actions whose probability has vanished must not overflow the step, and must be able to recover.
            trial = logits + jnp.clip(step - row @ step, -5, 5)
            trial = jnp.maximum(trial - trial.max(), min_logit)
            tolerance = 4 * finfo.eps * (row @ scales + jnp.abs(penalty))
            is_better = compute_row(trial) @ q - compute_terms(trial)[0] >= row @ q - penalty - tolerance
            damping = jnp.where(is_better, jnp.maximum(damping / 3, np.sqrt(finfo.eps)), damping * 10)
            is_accepted = is_better & (gains.max() > 64 * finfo.eps)
            return iteration + 1, jnp.where(is_accepted, trial, logits), damping, gains.max()

        one = jnp.ones((), q.dtype)
        _, logits, _, max_gain = lax.while_loop(
            lambda state: (state[0] < _MAX_ASCENT_STEPS) & (state[3] > 64 * finfo.eps),
            apply_newton_step,
            (jnp.int32(0), jnp.zeros_like(q), one, one),
        )
        return jnp.where(max_gain <= np.sqrt(finfo.eps), compute_row(logits), np.nan)

    def check(self, shape: tuple[int, int]) -> None:
        """Raise ValueError unless the regulariser is valid on an MDP of this shape. Update `code_hash`."""
        if not self.is_user_defined:
            return
        uniform, x = np.full(shape[1], 1 / shape[1]), np.int32(0)

        def evaluate_methods(regularizer: Regularizer, row: Row, x: Array) -> tuple[PenaltyTerms, Row | None]:
            has_closed_form = type(regularizer).greedy is not Regularizer.greedy
            return regularizer.terms(row, jnp.log(row), x), regularizer.greedy(row, x) if has_closed_form else None

        self.code_hash = hash_jaxpr(evaluate_methods, self, uniform, x)
        key = self.code_hash, shape, *(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(self))
        if key not in _validated_keys:
            _validate_convexity(self, shape)
            if len(_validated_keys) >= _MAX_VALIDATED_KEYS:
                _validated_keys.clear()
            _validated_keys.add(key)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(temperature={self.temperature})"

    def tree_flatten(self) -> tuple[tuple[dict[str, object]], _StaticData]:
        """Flatten the attributes in sorted order, on which stored fingerprints depend."""
        attributes = {name: value for name, value in vars(self).items() if name not in ("function", "code_hash")}
        return (attributes,), (self.function, self.code_hash)

    @classmethod
    def tree_unflatten(cls, static: _StaticData, children: tuple[dict[str, object]]) -> Self:
        """Rebuild without validation, which cannot run on tracers."""
        regularizer = object.__new__(cls)
        vars(regularizer).update(children[0], function=static[0], code_hash=static[1])
        return regularizer


class Entropy(Regularizer):
    """Omega = temperature x sum f log f."""

    def terms(self, row: Row, log_row: Row, x: IntScalar) -> PenaltyTerms:
        return self.temperature * (row * log_row).sum(), self.temperature * (1 + log_row)

    def greedy(self, q: Row, x: IntScalar = 0) -> Row:
        return jax.nn.softmax(q / self.temperature)


class KL(Entropy):
    """Omega = temperature x sum f log(f / reference), for a [state, action] policy with no zeros."""

    def __init__(self, temperature: float, reference: ArrayLike) -> None:
        super().__init__(temperature)
        self.reference = checks.validate_distributions("reference", reference)
        if not self.reference.all():
            entry = checks.describe_first_entry("reference", self.reference, self.reference == 0)
            raise ValueError(
                f"{entry}, but the KL divergence needs a reference policy with no zeros. Mix in the uniform policy."
            )
        self.log_reference: AnyArray = np.log(self.reference)

    def _get_log_reference(self, x: IntScalar) -> Row:
        rows = self.log_reference  # inside a chain it may be a view of flat memory, which must not be copied
        return (jnp.asarray(rows) if isinstance(rows, np.ndarray) else rows)[x]

    def terms(self, row: Row, log_row: Row, x: IntScalar) -> PenaltyTerms:
        return super().terms(row, log_row - self._get_log_reference(x), x)

    def greedy(self, q: Row, x: IntScalar = 0) -> Row:
        return jax.nn.softmax(q / self.temperature + self._get_log_reference(x))

    def check(self, shape: tuple[int, int]) -> None:
        checks.validate_shape("reference", self.reference, shape)
        super().check(shape)


class Tsallis(Regularizer):
    """Omega = temperature x (sum f^2 - 1) / 2. Its optimal policies can have exact zeros."""

    def terms(self, row: Row, log_row: Row, x: IntScalar) -> PenaltyTerms:
        return self.temperature * ((row * row).sum() - 1) / 2, self.temperature * row

    def greedy(self, q: Row, x: IntScalar = 0) -> Row:
        from optax.projections import projection_simplex  # slow to import

        return projection_simplex((q - q.max()) / self.temperature)


class OwnRegularizer(Regularizer):
    """Omega = temperature x `function(row, x)`, for a strictly convex function written in `jax.numpy`."""

    function: PenaltyFunction

    def __init__(self, function: PenaltyFunction, temperature: float = 1.0) -> None:
        super().__init__(temperature)
        self.function = function

    def terms(self, row: Row, log_row: Row, x: IntScalar) -> PenaltyTerms:
        row = jnp.where(row > 0, row, jnp.finfo(row.dtype).tiny)  # f log f is then finite at 0

        def compute_penalty(row: Row) -> Array:
            if shape := jnp.shape(value := self.function(row, x)):
                raise ValueError(f"A regulariser must return one number for (row, x), got shape {shape}. Sum the row.")
            return self.temperature * jnp.asarray(value, row.dtype)

        return jax.value_and_grad(compute_penalty)(row)


type RegularizerLike = Regularizer | PenaltyFunction | None


def make_regularizer(value: RegularizerLike) -> Regularizer | None:
    """Wrap a function of (row, x) in `OwnRegularizer`. Return a regulariser or None unchanged."""
    if value is None or isinstance(value, Regularizer):
        return value
    if not callable(value) or isinstance(value, type):
        raise ValueError(f"regularizer must be like acjax.Entropy(0.5), or a function of (row, x); got {value!r}.")
    return OwnRegularizer(value)


def compute_penalty_terms(regularizer: Regularizer | None, policy: PairArray) -> tuple[StateVector, PairArray]:
    """Return Omega and its gradient in every state. Without a regulariser both are 0."""
    if regularizer is None:
        return jnp.zeros(len(policy), policy.dtype), jnp.zeros_like(policy)
    return jax.vmap(regularizer.terms)(policy, _compute_safe_log(policy), jnp.arange(len(policy), dtype=jnp.int32))


def _validate_convexity(regularizer: Regularizer, shape: tuple[int, int]) -> None:
    """Raise ValueError unless `regularizer` is finite and convex along chords of the simplex in every state.

    Convexity puts each increment between the directional derivatives at its two ends. With many actions, random
    chords can miss a single direction of negative curvature, so the Hessian at one midpoint is tested too.
    """
    rows, name = _sample_chords(*shape), get_function_name(regularizer.function or regularizer)
    midpoint, states = _POINTS_PER_CHORD // 2, np.arange(shape[0], dtype=np.int32)

    def evaluate_state(arguments: tuple[Array, Array]) -> tuple[PenaltyTerms, Array]:
        chords, x = arguments
        terms = jax.vmap(jax.vmap(lambda row: regularizer.terms(row, jnp.log(row), x)))(chords)
        return terms, jax.jacfwd(lambda row: regularizer.terms(row, jnp.log(row), x)[1])(chords[-1, midpoint])

    with float64_on_host():
        (values, slopes), hessians = jax.device_get(jax.jit(lambda rows: lax.map(evaluate_state, (rows, states)))(rows))

    def raise_if_any(is_invalid: np.ndarray, rows: np.ndarray, message: str) -> None:
        if is_invalid.any():
            index = np.unravel_index(is_invalid.argmax(), is_invalid.shape)
            row = np.array2string(rows[index], precision=4, separator=", ", threshold=8)
            raise ValueError(f"regularizer {name} {message.format(f'row = {row} in state x = {index[0]}')}")

    is_finite = np.isfinite(values) & np.isfinite(slopes).all(-1)
    raise_if_any(~is_finite, rows, "or its slope is not finite at {}. It must be finite for positive probabilities.")
    message = (
        "is not convex near {}, or its slope is not its gradient, so a local maximum need not be the optimum. "
        "Check the sign: the regulariser is subtracted from the reward, so it must be a convex penalty."
    )
    steps, increments = np.diff(rows, axis=2), np.diff(values)
    magnitude = (np.abs(slopes) * rows).sum(-1)
    tolerance = _CONVEXITY_TOLERANCE * (magnitude + np.abs(values)).max(-1, keepdims=True)
    lower, upper = (slopes[:, :, :-1] * steps).sum(-1), (slopes[:, :, 1:] * steps).sum(-1)
    raise_if_any(np.maximum(lower - increments, increments - upper) > tolerance, rows, message)

    projection = np.eye(shape[1]) - 1 / shape[1]
    curvatures = np.linalg.eigvalsh(projection @ np.nan_to_num(hessians, posinf=0, neginf=0) @ projection)
    scale = np.abs(curvatures).max(-1) + magnitude[:, -1, midpoint]
    raise_if_any(curvatures[:, 0] < -_CONVEXITY_TOLERANCE * scale, rows[:, -1, midpoint], message)


def _sample_chords(state_count: int, action_count: int) -> Float[np.ndarray, "state chord point action"]:
    """Return points on random chords. The ends range from near the vertices, in the first chord, to near the centre."""
    chord_count = min(max(_MAX_FLOATS // (state_count * _POINTS_PER_CHORD * action_count), _MIN_CHORDS), _MAX_CHORDS)
    uniform = np.random.default_rng(0).random((2, state_count, chord_count, 1, action_count))
    exponents = np.geomspace(30 * action_count, 0.5, chord_count)[:, None, None]
    weights = (uniform / uniform.max(-1, keepdims=True)) ** exponents + _MIN_PROBABILITY
    start, end = weights / weights.sum(-1, keepdims=True)
    fraction = np.linspace(0, 1, _POINTS_PER_CHORD)[:, None]
    return (1 - fraction) * start + fraction * end
