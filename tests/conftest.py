"""Every test runs with strict promotion, four CPU devices and a kernel cache of its own."""

import os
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
