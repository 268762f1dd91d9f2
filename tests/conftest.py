"""Every test runs with strict promotion, four CPU devices and a kernel cache that starts empty."""

import os
import tempfile

import jax
import pytest
from hypothesis import HealthCheck, settings

from tests import sampling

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


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="also run the exhaustive cases")
    parser.addoption("--kernel-cache", help="a directory of kernels to share with another run")


def pytest_configure(config):
    if not hasattr(config, "workerinput"):  # xdist's workers inherit the cache, as subprocesses do
        directory = tempfile.TemporaryDirectory()
        config.add_cleanup(directory.cleanup)
        os.environ["JAXSCATTER_CACHE_DIR"] = config.getoption("kernel_cache") or directory.name


@pytest.hookimpl(tryfirst=True)  # so that `-m` sees the marks, and `-k` does not alter the sample
def pytest_collection_modifyitems(config, items):
    beyond = dict(sampling.beyond_samples(items))
    items[:] = [x for x in items if beyond.get(x, True)]
    for item in beyond:
        item.add_marker("exhaustive")
        item.add_marker("unoptimised")
    if not config.getoption("exhaustive"):
        config.hook.pytest_deselected(
            items=[x for x in items if x.get_closest_marker("exhaustive")]
        )
        items[:] = [x for x in items if not x.get_closest_marker("exhaustive")]


@pytest.fixture(autouse=True)
def device(request, monkeypatch):
    """Tests of the CPU kernels and of meshes stay on the CPU where the rest run on a GPU."""
    if not (ON_GPU and request.node.get_closest_marker("cpu")):
        yield
        return
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture(autouse=True)
def optimisation(request, monkeypatch):
    """Compiling is most of a test's time. Tests of rounding and of edge cases keep it all."""
    is_quick = request.node.get_closest_marker("unoptimised") is not None and not ON_GPU
    jax.config.update("jax_disable_most_optimizations", is_quick)
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", str(is_quick))  # for subprocesses


@pytest.fixture(scope="module", autouse=True)
def release_executables():
    """Thousands of live executables would exhaust the process's memory maps."""
    yield
    jax.clear_caches()
