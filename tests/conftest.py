import importlib.util
import os
import tempfile

import pytest
from hypothesis import settings

os.environ["MPLBACKEND"] = "agg"
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # workers and subprocesses share one GPU
settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=25)
settings.load_profile("seeded")


def pytest_configure(config):
    """Workers and subprocesses share one compilation cache, which lasts for this run only."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        cache_directory = tempfile.TemporaryDirectory(prefix="acjax-tests-")
        config.add_cleanup(cache_directory.cleanup)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = cache_directory.name
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.2"


@pytest.fixture(autouse=True)
def close_figures():
    yield
    import matplotlib.pyplot as plt

    plt.close("all")


def pytest_collection_modifyitems(items):
    if importlib.util.find_spec("jax_cuda13_plugin") is None and "JAX_PLATFORMS" not in os.environ:
        for item in items:
            if item.get_closest_marker("emulated"):
                item.add_marker(pytest.mark.skip(reason="the CUDA compiler is missing: run `make test-kernel`"))


@pytest.fixture
def gpu():
    import jax

    from acjax.engine.host.sharding import get_unsupported_reason

    if reason := get_unsupported_reason(jax.devices()[0]):
        pytest.skip(f"the kernel cannot run: {reason}")


@pytest.fixture(params=["scan", "kernel"])
def engine(request):
    if request.param == "kernel":
        request.getfixturevalue("gpu")
    return request.param
