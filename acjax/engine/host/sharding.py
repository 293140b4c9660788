"""Placing chains on this process's devices, and compiling a back end for them."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Int

from acjax.engine.backends.cpu_scan import CpuScan
from acjax.engine.backends.interface import Backend, Inputs
from acjax.engine.chain.advance import advance_chain
from acjax.engine.chain.recorders import Recorder
from acjax.engine.chain.state import ChainSpec, ChainState
from acjax.engine.host.partition import Partition

type Devices = tuple[jax.Device, ...]
_MIN_COMPUTE_CAPABILITY = 7.5  # the T4
_REPLICATED, _BY_CHAIN = PartitionSpec(), PartitionSpec(None, "chain")


@dataclasses.dataclass(frozen=True)
class Engine:
    """A back end on all of `devices`, with the sizes of its calls."""

    backend: Backend
    devices: Devices
    partition: Partition

    @property
    def name(self) -> str:
        return self.backend.name

    def put_arrays[T](self, arrays: T, by_chain: bool = False) -> T:
        """Copy `arrays` to every device, or split their chain axis among the devices."""
        return jax.device_put(arrays, _get_sharding(self.devices, _BY_CHAIN if by_chain else _REPLICATED))

    def assign_rows(self, chain_count: int) -> tuple[Int[np.ndarray, " chain"], Int[np.ndarray, " device"]]:
        """Assign chains to the devices in turn. Return their rows in a shard, and each device's count."""
        local_rows, device_indices = np.divmod(np.arange(chain_count), device_count := len(self.devices))
        rows = device_indices * (self.partition.shard_capacity // device_count) + local_rows
        return rows, np.bincount(device_indices, minlength=device_count)

    def start_chains(
        self, state: ChainState, active_counts: np.ndarray, buffer: Array | None
    ) -> tuple[ChainState, Array]:
        """Return `state`, broadcast to the [problem, chain] axes of its words, and `active_counts`, on the devices.

        They overwrite `buffer`, the memory of finished chains: new pages cost more than a short run does.
        """
        if buffer is None:
            buffer = _compile_allocation(self.devices)((*state.words.shape[:2], state.memory.shape[-1]))
        return _compile_start(self.devices)(state, active_counts, buffer)


@functools.lru_cache(64)
def compile_advance(
    backend: Backend, devices: Devices, spec: ChainSpec, recorder: Recorder
) -> Callable[..., ChainState]:
    """Return `backend.advance_chains` of (inputs, states), jitted over `devices`. It consumes `states`."""
    advance: Callable[..., ChainState] = functools.partial(
        backend.advance_chains, functools.partial(advance_chain, spec, recorder)
    )
    sharding = _get_sharding(devices, _BY_CHAIN)
    if len(devices) > 1:
        in_specs = Inputs(_REPLICATED, _REPLICATED, _BY_CHAIN), _BY_CHAIN  # type: ignore[arg-type]
        advance = jax.shard_map(advance, mesh=sharding.mesh, in_specs=in_specs, out_specs=_BY_CHAIN, check_vma=False)
    return jax.jit(advance, out_shardings=sharding, donate_argnums=1, compiler_options=dict(backend.compiler_options))


@functools.cache
def _get_sharding(devices: Devices, spec: PartitionSpec) -> NamedSharding:
    return NamedSharding(Mesh(np.array(devices), ("chain",)), spec)


@functools.cache
def _compile_start(devices: Devices) -> Callable[..., tuple[ChainState, Array]]:
    def start_chains(state: ChainState, active_counts: Array, _: Array) -> tuple[ChainState, Array]:
        shape = state.words.shape[:2]
        return jax.tree.map(lambda array: jnp.broadcast_to(array, (*shape, array.shape[-1])), state), active_counts

    options = dict(CpuScan.compiler_options) if devices[0].platform == "cpu" else None
    sharding = _get_sharding(devices, _BY_CHAIN)
    return jax.jit(start_chains, out_shardings=sharding, donate_argnums=2, keep_unused=True, compiler_options=options)


@functools.cache
def _compile_allocation(devices: Devices) -> Callable[[tuple[int, ...]], Array]:
    return jax.jit(jnp.zeros, static_argnums=0, out_shardings=_get_sharding(devices, _BY_CHAIN))


def get_local_devices() -> Devices:
    """Return this process's devices, or only the one that `jax.default_device` names."""
    default = jax.config.jax_default_device
    return tuple(jax.local_devices(backend=default) if isinstance(default, str | None) else [default])


def get_kernel_target(device: jax.Device) -> jax.Device | None:
    """Return `device` if it is a GPU that the kernel supports."""
    is_nvidia = getattr(device, "device_vendor", "").startswith("NVIDIA")
    return device if is_nvidia and float(device.compute_capability) >= _MIN_COMPUTE_CAPABILITY else None


def get_unsupported_reason(device: jax.Device) -> str | None:
    """Return why the kernel cannot run on `device`, or None if it can."""
    if get_kernel_target(device):
        return None
    return f"it needs an NVIDIA GPU of compute capability 7.5 (T4) or later, and JAX is using {device.device_kind}"
