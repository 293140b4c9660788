"""Scopes for float64 computation that leave the caller's JAX options unchanged."""

import contextlib
from collections.abc import Iterator

import jax
from jax._src import xla_bridge
from jax._src.config import config_states  # most of the options below have no public context manager

# The options that change results or make valid code raise. All but the first have JAX's default value.
_PINNED_OPTIONS = {
    # Arithmetic
    "jax_enable_x64": True,
    "jax_numpy_dtype_promotion": "standard",
    "jax_numpy_rank_promotion": "allow",
    "jax_default_matmul_precision": None,
    "jax_optimization_level": "UNKNOWN",
    **dict.fromkeys(["jax_cpu_flush_subnormals", "jax_accurate_erf_inv", "jax_softmax_custom_jvp"], True),
    # Random numbers
    "jax_default_prng_impl": "threefry2x32",
    "jax_random_seed_offset": 0,
    "jax_random_normal_mode": "low",
    "jax_legacy_prng_key": "allow",
    **dict.fromkeys(["jax_threefry_partitionable", "jax_legacy_random_uniform"], True),
    **dict.fromkeys(["jax_high_dynamic_range_gumbel", "jax_enable_custom_prng"], False),
    # Tracing
    **dict.fromkeys(["jax_disable_jit", "jax_no_tracing", "jax_no_execution", "eager_constant_folding"], False),
    **dict.fromkeys(["jax_scan3", "jax_remat3", "jax_custom_jvp3", "jax_custom_vjp3"], False),
    # Debugging checks
    "jax_allowed_constants_max_bytes": -1,
    **dict.fromkeys(["jax_debug_nans", "jax_debug_infs", "jax_debug_key_reuse"], False),
    **dict.fromkeys(["jax_enable_checks", "jax_check_tracer_leaks", "jax_check_static_indices"], False),
    **{f"jax_error_checking_behavior_{error}": "ignore" for error in ("nan", "divide", "oob")},
    **{f"jax_transfer_guard_{path}": "allow" for path in ("host_to_device", "device_to_device", "device_to_host")},
}
_PINNED_STATES = [(config_states[name], value) for name, value in _PINNED_OPTIONS.items() if name in config_states]
_DEFAULT_DEVICE_STATE = config_states["jax_default_device"]


def get_host_device() -> jax.Device:
    """Return the CPU device. Under JAX_PLATFORMS=cuda, start its back end first, without making it the default.

    The ODE and the exact solvers are sized by the host's memory, and JAX's callbacks need a CPU device.
    """
    if "cpu" not in (backends := xla_bridge.backends()):
        with xla_bridge._backend_lock:
            backends["cpu"] = backends.get("cpu") or xla_bridge._init_backend("cpu")
    return jax.local_devices(backend="cpu")[0]


@contextlib.contextmanager
def float64_scope(device: jax.Device | None = None) -> Iterator[None]:
    """Apply the JAX options that acjax computes with, and any default `device`, in the calling thread only.

    Only the options that differ are set, since reading one costs far less. A nested scope reads them again,
    because a user's function may have changed one in between.
    """
    scopes = [state(value) for state, value in _PINNED_STATES if state.value not in (value, None)]
    if device is not None and _DEFAULT_DEVICE_STATE.value is not device:
        scopes.append(jax.default_device(device))
    if not jax.sharding.get_abstract_mesh().empty:
        with contextlib.suppress(ValueError):  # under a trace, the caller's mesh cannot be replaced
            scopes.append(jax.set_mesh(None))
    for scope in scopes:  # an ExitStack would cost as much as reading every option
        scope.__enter__()
    try:
        yield
    finally:
        for scope in scopes:
            scope.__exit__(None, None, None)


def float64_on_host() -> contextlib._GeneratorContextManager[None]:
    """Compute in float64 on the CPU, where small sequential solves are fastest.

    Both settings are thread-local, so each worker thread must enter this scope.
    """
    return float64_scope(get_host_device())
