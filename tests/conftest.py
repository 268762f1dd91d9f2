"""Every test runs with strict promotion, four CPU devices and a kernel cache of its own."""

import collections
import os
import random
import tempfile

import jax
import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # subprocesses share the GPU
jax.config.update("jax_default_matmul_precision", "highest")
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")

ON_GPU = jax.default_backend() == "gpu"

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


_SMALLEST_SHARED = 6


def pytest_addoption(parser):
    text = "Runs only this share of the cases of each large test that is marked `shared`."
    parser.addoption(
        "--share", nargs=2, type=int, default=(0, 1), metavar=("NUMBER", "OF"), help=text
    )


def pytest_collection_modifyitems(config, items):
    """Compiling every case on every JAX version would not fit in CI's time."""

    def test_of(item):
        return item.nodeid.rstrip("0123456789")

    (number, shares), cases = config.getoption("share"), collections.Counter(map(test_of, items))

    def share_of(item):
        marker = item.get_closest_marker("shared")
        if marker and "to" in marker.kwargs:
            return marker.kwargs["to"] % shares
        if marker and cases[test_of(item)] >= _SMALLEST_SHARED:
            # By lot, since the cases' own numbers follow their parameters.
            return random.Random(item.nodeid).randrange(shares)
        return number

    others = [item for item in items if share_of(item) != number]
    config.hook.pytest_deselected(items=others)
    items[:] = [item for item in items if item not in others]


@pytest.fixture(scope="session", autouse=True)
def kernel_cache():
    with tempfile.TemporaryDirectory() as directory:
        os.environ["JAXSCATTER_CACHE_DIR"] = directory
        yield directory


@pytest.fixture(autouse=True)
def device(request, monkeypatch):
    """Tests of the CPU kernels and of meshes stay on the CPU where the rest run on a GPU."""
    if not (ON_GPU and request.node.get_closest_marker("cpu")):
        yield
        return
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture(scope="module", autouse=True)
def release_executables():
    """Thousands of live executables would exhaust the process's memory maps."""
    yield
    jax.clear_caches()
