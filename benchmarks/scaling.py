"""Times forward and backward passes at ten times the updates, and then ten times the table too."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from absl import app

import jaxscatter as js
from benchmarks import harness, report
from benchmarks.inputs import Inputs

_UPDATES, _POSITIONS = 500_000, 50_000


def _segments(name: str, width: int) -> Callable[..., Any]:
    def build(inputs: Inputs, count: int, length: int) -> Any:
        arguments = inputs.values((count, width)), inputs.indices((count,), length)
        return lambda x, ids: getattr(js, f"segment_{name}")(x, ids, length), arguments

    return build


def _elements(inputs: Inputs, count: int, length: int) -> Any:
    def add(updates: jax.Array, indices: jax.Array) -> jax.Array:
        return js.scatter_add(jnp.zeros((length // 64, 512)), indices, updates)

    shape = count // 64, 512
    return add, (inputs.values(shape), inputs.indices(shape, length // 64))


def _messages(inputs: Inputs, count: int, length: int) -> Any:
    def convolve(varied: Any, sources: jax.Array, ids: jax.Array) -> jax.Array:
        return js.gather_reduce(varied[0], sources, ids, length, weights=varied[1])

    varied = inputs.values((length, 64)), inputs.values((count,))
    return convolve, (varied, *inputs.indices((2, count), length))


_CALLS = {
    "`scatter_add`, 4M elements": _elements,
    "`segment_sum`, scalars": _segments("sum", 1),
    **{f"`segment_{x}`, rows of 64": _segments(x, 64) for x in ("sum", "max", "prod", "std")},
    "`segment_softmax`, rows of 8": _segments("softmax", 8),
    "`gather_reduce`, rows of 64": _messages,
}


def _cost(function: Callable[..., Any], arguments: Any) -> tuple[float, int]:
    """The seconds, and the bytes of the arguments, temporaries and results."""
    cotangent = jnp.ones(jax.eval_shape(function, *arguments).shape)
    both, arguments = harness.with_backward(function), (cotangent, *arguments)
    memory = jax.jit(both).lower(*arguments).compile().memory_analysis()
    size = memory.argument_size_in_bytes + memory.temp_size_in_bytes + memory.output_size_in_bytes
    run = harness.jitted(both, *arguments)
    run()
    return min(harness.seconds(run) for _ in range(5)), size


def main(_: Sequence[str]) -> None:
    rows = []
    for name, build in _CALLS.items():
        (time, size), *larger = (
            _cost(*build(Inputs("uniform"), a * _UPDATES, b * _POSITIONS))
            for a, b in ((1, 1), (10, 1), (10, 10))
        )
        growth = [f"{t / time:.1f}x, {s / size:.1f}x" for t, s in larger]
        rows.append([name, f"{1e3 * time:.1f} ms, {size / 1e6:.0f} MB", *growth])
    print(report.table(["Call", "Time, memory", "10x the updates", "And 10x the table"], rows))


if __name__ == "__main__":
    app.run(main)
