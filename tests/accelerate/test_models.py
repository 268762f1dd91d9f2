"""The benchmarks' programs give the same results under `accelerate` as under `jit`."""

import jax
import pytest

import jaxscatter as js
from benchmarks.inputs import DISTRIBUTIONS
from benchmarks.models import PROGRAMS
from tests.support.accelerated import BUDGET, assert_agree

pytestmark = [pytest.mark.sample(3), pytest.mark.unoptimised]

SMALL = {"nodes": 53, "edges": 601, "features": 12}  # no block size divides the edges
NAMES = [name for name, program in PROGRAMS.items() if not program.needs]
both_passes = pytest.mark.parametrize("training", [False, True], ids=["forward", "training"])


def assert_matches_jit(name, training, **sizes):
    program = PROGRAMS[name]
    function, _ = program.abstract(training, **sizes)
    ours, theirs = js.accelerate(function, budget=BUDGET), jax.jit(function)
    for distribution in DISTRIBUTIONS:
        _, arguments = program.concrete(training, distribution, **sizes)
        assert_agree(ours(*arguments), theirs(*arguments), program.tolerance)


@both_passes
@pytest.mark.parametrize("name", NAMES)
def test_matches_jit(name, training):
    assert_matches_jit(name, training, **SMALL)


@pytest.mark.parametrize("name", ["gine", "egnn"])
def test_stacked_layers_match_jit(name):
    assert_matches_jit(name, True, **SMALL, layers=2)


@pytest.mark.parametrize("name", NAMES)
def test_shapes_are_those_of_the_arguments(name):
    _, shapes = PROGRAMS[name].abstract(True, **SMALL)
    _, arguments = PROGRAMS[name].concrete(True, **SMALL)
    assert shapes == jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arguments)
