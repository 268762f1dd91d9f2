"""What the PyTorch and torch_scatter front ends lower to, import and document."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxscatter as js
from jaxscatter.frontends import torch, torch_scatter
from tests.support import lowered_text, output_of, start_python
from tests.support.doctests import run_examples
from tests.support.torch_support import integers

pytestmark = pytest.mark.cpu

BATCH, EDGES, WIDTH, NODES = 2, 1024, 48, 700
SRC = jax.ShapeDtypeStruct((BATCH, EDGES, WIDTH), np.float32)
INDEX = integers(NODES, BATCH, EDGES).astype(np.int32)
OPERATIONS = r'(?:custom_call @jaxscatter_|"stablehlo\.(?:gather|scatter)").*?: \((tensor.*?)\) ->'


def most_indices(function, *arguments, platform):
    """The size of the largest integer operand of any kernel, scatter or gather."""
    operands = "".join(
        re.findall(OPERATIONS, lowered_text(function, *arguments, platform=platform), re.S)
    )
    shapes = re.findall(r"tensor<([\dx]+)xu?i32>", operands)
    return max(math.prod(map(int, shape.split("x"))) for shape in shapes)


def table(src):
    return jnp.zeros((BATCH, NODES, WIDTH), src.dtype)


ON_ELEMENTS = [
    lambda src, index: torch.scatter_add(table(src), 1, index, src),
    lambda src, index: torch.gather(src, 1, index),
    lambda src, index: jax.grad(lambda x: torch.gather(x, 1, index).sum())(src),
    lambda src, index: torch_scatter.scatter_sum(src, index, 1, dim_size=NODES),
]


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
@pytest.mark.parametrize("index", [INDEX, INDEX[0]], ids=["batched", "shared"])
@pytest.mark.parametrize("name", ["scatter_sum", "scatter_mean", "scatter_max", "scatter_softmax"])
def test_torch_scatters_broadcast_takes_the_row_path(name, index, platform):
    def call(src, index):
        return getattr(torch_scatter, name)(src, index, 1, dim_size=NODES)

    # An arg output needs a position for each element, which must not be mistaken for indices.
    values_only = (lambda *xs: call(*xs)[0]) if name == "scatter_max" else call
    assert most_indices(values_only, SRC, index, platform=platform) == index.size


@pytest.mark.parametrize("call", ON_ELEMENTS)
def test_traced_broadcast_reaches_the_kernel_as_rows(call):
    def expanding(src, index):
        return call(src, jnp.broadcast_to(index[..., None], src.shape))

    assert most_indices(expanding, SRC, INDEX, platform="cpu") == INDEX.size
    whole = jax.ShapeDtypeStruct(SRC.shape, np.int32)
    assert most_indices(call, SRC, whole, platform="cpu") == whole.size


@pytest.mark.parametrize("module", [np, jnp])
@pytest.mark.parametrize("call", ON_ELEMENTS)
def test_concrete_broadcast_takes_the_row_path_in_xla_too(call, module):
    expanded = module.broadcast_to(INDEX[..., None], SRC.shape)
    assert most_indices(lambda src: call(src, expanded), SRC, platform="cuda") == INDEX.size


def test_a_mean_of_integers_does_not_overflow():
    assert torch.index_reduce(np.uint8([200]), 0, [0], np.uint8([100]), "mean").tolist() == [150]


def test_front_end_adds_nothing_to_the_program():
    def front_end(src, index):
        return torch.index_add(table(src), 1, index, src)

    def direct(src, index):
        keywords = {"reduction": "add", "wrap_negative_indices": False}
        return js.scatter_slices(table(src), index, src, 1, **keywords)

    ours, theirs = (lowered_text(each, SRC, INDEX[0]) for each in (front_end, direct))
    assert ours.splitlines()[1:] == theirs.splitlines()[1:]


def test_symbolic_number_of_updates():
    arguments = jax.export.symbolic_args_specs((SRC, np.zeros(SRC.shape, np.int32)), "_, e, _")
    assert jax.eval_shape(ON_ELEMENTS[0], *arguments).shape == (BATCH, NODES, WIDTH)


def test_pytorch_is_not_imported():
    code = "import sys; from jaxscatter.frontends import torch, torch_scatter; print(*sys.modules)"
    assert "torch" not in output_of(start_python("-c", code)).split()


@pytest.mark.parametrize("module", [torch, torch_scatter])
def test_docstrings(module):
    for documented in (module, *(getattr(module, name) for name in module.__all__)):
        assert run_examples(documented.__name__, documented.__doc__) > 0
