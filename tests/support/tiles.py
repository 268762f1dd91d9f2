"""Runs functions of rows in a generated loop, and fails if XLA ran them instead."""

import contextlib
from unittest import mock

import jax
from jax.core import ShapedArray

from jaxscatter._accelerate import products
from jaxscatter._lowering.backends import division, tiled
from jaxscatter._primitives.edges import edge_p
from jaxscatter._program import Body, Grid, Program, Read, Write


@contextlib.contextmanager
def at_any_size():
    """Small programs get sorted loops, and their products move to the tables."""
    with (
        mock.patch.multiple(division, SHORTEST_SORTED_ROW=1, FEWEST_SORTED_POSITIONS=1),
        mock.patch.object(products, "SMALLEST_MATRIX", 1),
    ):
        yield


@contextlib.contextmanager
def in_loops():
    """Gives even one tile of edges a loop. Each program that is lowered meanwhile must get one."""
    tiled.traced.clear_cache()  # a test may have changed how loops are made
    with mock.patch.object(tiled, "FEWEST_EDGES", 16), tiled.OUTCOMES.recorded() as outcomes:
        yield
    tiled.traced.clear_cache()
    reasons = [x for _, x in outcomes if isinstance(x, str) and x != "no CPU kernel can run here"]
    assert any(isinstance(x, int) for _, x in outcomes) and not reasons, outcomes


def on_each_row(function, *arrays):
    """As `vmap` does, for a function that returns a list."""
    edges = len(arrays[0])
    body = Body.trace(function, [ShapedArray(x.shape[1:], x.dtype) for x in arrays])
    writes = tuple(Write((edges, *x.shape), x.dtype) for x in body.outputs)
    program = Program(Grid((edges,)), (), (Read(),) * len(arrays), body, writes, budget=1 << 20)
    return jax.jit(lambda *xs: edge_p.bind(*xs, program=program))(*arrays)
