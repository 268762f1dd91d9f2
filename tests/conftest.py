"""Every test runs with strict promotion, four CPU devices and a kernel cache of its own."""

import os
import tempfile

import jax
import pytest
from hypothesis import HealthCheck, settings

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")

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


@pytest.fixture(scope="module", autouse=True)
def release_executables():
    """Thousands of live executables would exhaust the process's memory maps."""
    yield
    jax.clear_caches()
