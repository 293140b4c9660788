"""The engine, the device and the versions, on which a result's last digits depend."""

import functools
from collections.abc import Mapping
from importlib.metadata import version

import acjax
from acjax.engine.host.sharding import Engine
from acjax.results.summary import JsonObject


@functools.cache
def _get_versions() -> Mapping[str, str]:
    return {"acjax": acjax.__version__} | {name: version(name) for name in ("jax", "jaxlib", "diffrax", "numpy")}


def get_provenance(engine: Engine | None = None) -> JsonObject:
    """Return the provenance of a result whose chains ran on `engine`, or of one without chains."""
    device = engine.devices[0].device_kind if engine else "cpu"
    return {"engine": engine and engine.name, "device": device, "versions": _get_versions()}
