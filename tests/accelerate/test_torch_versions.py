"""The benchmarks' programs give the same results in eager PyTorch as under `jit`."""

import jax
import jax.numpy as jnp
import pytest

from benchmarks.inputs import DISTRIBUTIONS
from benchmarks.models import PROGRAMS, Sizes
from tests.support.accelerated import assert_agree

torch = pytest.importorskip("torch")

from benchmarks.models.torch_versions import VERSIONS, tensors  # noqa: E402

pytestmark = [
    pytest.mark.cpu,
    pytest.mark.sample(3),
    pytest.mark.filterwarnings("ignore:Sparse"),
    pytest.mark.unoptimised,
]

SMALL = {"nodes": 53, "edges": 601, "features": 12, "layers": 2}


def to_array(x):
    dtype = jnp.dtype(str(x.dtype).removeprefix("torch."))
    return x.detach().float().numpy().astype(dtype)  # PyTorch gives NumPy no bfloat16


@pytest.mark.parametrize("training", [False, True], ids=["forward", "training"])
@pytest.mark.parametrize("name", VERSIONS)
def test_matches_jit(name, training):
    program, version = PROGRAMS[name], VERSIONS[name]
    if reason := program.missing():
        pytest.skip(reason)
    theirs = jax.jit(program.abstract(training, **SMALL)[0])
    for distribution in DISTRIBUTIONS:
        _, arguments = program.concrete(training, distribution, **SMALL)
        expected, arguments = theirs(*arguments), tensors(arguments)
        for spelling in version.spellings:
            actual = version.call(spelling, Sizes(**SMALL), training)(*arguments)
            assert_agree(jax.tree.map(to_array, actual), expected, program.tolerance)
