"""Times calls in the programs that surround them, by default, with "xla" and with JAX's built-ins.

A kernel cannot fuse with its neighbours, so these are where the default could lose.
"""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags

import jaxscatter as js
from benchmarks import harness

_MATCH = flags.DEFINE_string("match", "", "Times only programs whose name has this pattern.")
_METHODS = {"add": "add", "max": "max", "update": "set"}


class Ours:
    def __init__(self, implementation: str | None):
        self.take = partial(js.gather_slices, implementation=implementation)
        self.put = partial(js.scatter_slices, implementation=implementation)
        self.segments = partial(self._segments, implementation=implementation)
        self.edges = partial(js.gather_reduce, implementation=implementation)

    @staticmethod
    def _segments(name: str, *arguments: Any, **options: Any) -> jax.Array:
        return getattr(js, f"segment_{name}")(*arguments, **options)


class Builtins:
    @staticmethod
    def take(x: jax.Array, indices: jax.Array, axis: int = 0) -> jax.Array:
        return x[(slice(None),) * axis + (indices,)]

    @staticmethod
    def put(x: jax.Array, indices: jax.Array, updates: Any, reduction: str = "update") -> jax.Array:
        return getattr(x.at[indices], _METHODS[reduction])(updates)

    @staticmethod
    def segments(name: str, x: jax.Array, ids: jax.Array, length: int) -> jax.Array:
        if name != "mean":
            return getattr(jax.ops, f"segment_{name}")(x, ids, length)
        counts = jax.ops.segment_sum(jnp.ones(len(ids)), ids, length)
        return jax.ops.segment_sum(x, ids, length) / jnp.maximum(counts, 1)[:, None]

    @staticmethod
    def edges(x: jax.Array, sources: jax.Array, ids: jax.Array, length: int) -> jax.Array:
        return jax.ops.segment_sum(x[sources], ids, length)


def _scan(step: Callable[..., jax.Array], table: jax.Array, *steps: jax.Array) -> jax.Array:
    return jax.lax.scan(lambda table, each: (step(table, *each), None), table, steps)[0]


def programs() -> Iterator[tuple[str, Callable[..., Any], tuple[Any, ...]]]:
    """Each name, a function of a library and some arrays, and those arrays."""
    random = np.random.default_rng(0)

    def floats(*shape: int) -> jax.Array:
        return jnp.asarray(random.random(shape, np.float32))

    def below(limit: int, *shape: int) -> jax.Array:
        return jnp.asarray(random.integers(0, limit, shape))

    lookup = floats(50_257, 768), below(50_257, 512)
    yield "lookup in a cast table", lambda m, w, i: m.take(w.astype(jnp.bfloat16), i), lookup
    yield "lookup in a scaled table", lambda m, w, i: m.take(w * 27.7, i), lookup
    yield "lookup in some columns", lambda m, w, i: m.take(w[:, :256], i), lookup
    yield "lookup in a transposed table", lambda m, w, i: m.take(w.T, i), (lookup[0].T, lookup[1])
    yield "bags in a scaled table", lambda m, w, i: m.edges(w * 27.7, i, i % 64, 64), lookup
    yield "a slice of a lookup", lambda m, w, i: m.take(w, i)[:, :8], lookup
    del lookup

    def products(m: Any, x: jax.Array, triples: jax.Array) -> jax.Array:
        return jax.vmap(lambda c: m.take(x, c, 1).prod(1).mean())(triples)

    yield "products of columns, vmap", products, (floats(20_000, 60), below(60, 400, 3))
    pairs = floats(20_000, 3), below(20_000, 10**6), below(20_000, 10**6)

    def distances(m: Any, x: jax.Array, i: jax.Array, j: jax.Array) -> jax.Array:
        return jnp.square(m.take(x, i) - m.take(x, j)).sum(1)

    yield "pair distances", distances, pairs
    yield "pair distances, grad", jax.grad(lambda *xs: distances(*xs).sum(), 1), pairs
    rows = floats(50_000, 64), below(50_000, 200_000, 3)
    yield "products of rows", lambda m, x, i: m.take(x, i).prod(1), rows
    yield "sums of rows", lambda m, x, i: m.take(x, i).sum(1), rows
    yield "a function of rows", lambda m, x, i: jnp.tanh(m.take(x, i[:, 0])), rows
    scalars = floats(10**6), below(10**6, 2 * 10**6)
    yield "a function of scalars", lambda m, x, i: jnp.tanh(m.take(x, i)) + 1, scalars
    yield "scalars at computed indices", lambda m, x, i: 2 * m.take(x, (i * 3 + 1) % 10**6), scalars
    yield "a histogram", lambda m, x, _: m.segments("sum", x * x, (x * 64).astype(int), 64), scalars

    def outer(m: Any, name: str, x: jax.Array, ids: jax.Array) -> jax.Array:
        return m.segments(name, (x[:, :, None] * x[:, None, :]).reshape(len(x), -1), ids, 500)

    for name in ("sum", "mean"):
        arguments = floats(100_000, 8), below(500, 100_000)
        yield f"{name} of outer products", lambda m, *xs, name=name: outer(m, name, *xs), arguments
    sparse = floats(4096, 256), below(50_000, 4096)
    yield "mean into a large table", lambda m, x, i: m.segments("mean", x, i, 50_000), sparse

    for name in _METHODS:
        for count in (4, 100):

            def loss(m: Any, table: jax.Array, *steps: jax.Array, name: str = name) -> jax.Array:
                return _scan(partial(m.put, reduction=name), table, *steps).sum()

            arguments = floats(300_000), below(300_000, 200, count), floats(200, count)
            yield f"scan of {count} x {name}", loss, arguments
            yield f"scan of {count} x {name}, grad", jax.grad(loss, (1, 3)), arguments

    def reads(m: Any, table: jax.Array, ids: jax.Array) -> jax.Array:
        return _scan(
            lambda state, i: jnp.tanh(state + m.take(table, i)), table[: ids.shape[1]], ids
        ).sum()

    def bags(m: Any, table: jax.Array, ids: jax.Array) -> jax.Array:
        return _scan(
            lambda state, i: jnp.tanh(state + m.edges(table, i, i % 8, 8)), table[:8], ids
        ).sum()

    for count in (64, 2048):
        arguments = floats(20_000, 256), below(20_000, 30, count)
        yield f"scan of {count} lookups", reads, arguments
        yield f"scan of {count} lookups, grad", jax.grad(reads, 1), arguments
        yield f"scan of {count} in bags, grad", jax.grad(bags, 1), arguments
    for name in ("sum", "max"):

        def lanes(m: Any, x: jax.Array, ids: jax.Array, name: str = name) -> jax.Array:
            def one(x: jax.Array, ids: jax.Array) -> jax.Array:
                return m.segments(name, x, ids, 10).clip(-99).sum()

            return jax.vmap(jax.value_and_grad(one))(x, ids)

        yield f"many small {name}s, vmap of grad", lanes, (floats(5000, 30, 4), below(10, 5000, 30))


def main(_: Sequence[str]) -> None:
    libraries = {"default": Ours(None), '"xla"': Ours("xla"), "JAX": Builtins()}
    print("Each cell has ms to run, MiB of temporaries and seconds to compile.\n")
    print("| Program |", " | ".join(libraries), "|\n|---|---|---|---|")
    for name, function, arguments in programs():
        if not re.search(_MATCH.value, name):
            continue
        contestants, notes = {}, []
        for label, library in libraries.items():
            start = time.perf_counter()
            compiled = jax.jit(partial(function, library)).lower(*arguments).compile()
            temporary = compiled.memory_analysis().temp_size_in_bytes / 2**20
            notes.append(f"{temporary:.0f}, {time.perf_counter() - start:.2f}")
            run = partial(lambda f, xs: jax.block_until_ready(f(*xs)), compiled, arguments)
            contestants[harness.OURS if label == "default" else label] = run
        case = harness.Case(contestants, tolerance=1e-2)
        harness.check(case)
        times = harness.measure(case, 5).values()
        cells = (f"{1e3 * seconds:.3g}, {note}" for seconds, note in zip(times, notes, strict=True))
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    app.run(main)
