"""Puts `js.accelerate` in the place of `jax.jit` around an unchanged model, and compares the two.

The model is that of `message_passing.py`, which knows nothing of jaxscatter.
"""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import message_passing
import numpy as np
import training
from absl import app, flags

import jaxscatter as js

flags.adopt_module_key_flags(training)
flags.FLAGS.set_default("steps", 10)
_NEIGHBOURS = flags.DEFINE_integer("neighbours", 40, "Of each digit.", lower_bound=1)
_HIDDEN = flags.DEFINE_integer("hidden", 128, "Width of each layer.", lower_bound=1)
MIB = 1 << 20
TOLERANCE = 1e-3  # of an array's largest element, since sums are taken in another order


def seconds(step: Callable[..., Any], *arguments: Any) -> float:
    start = time.perf_counter()
    jax.block_until_ready(step(*arguments))
    return time.perf_counter() - start


def assert_close(actual: jax.Array, expected: jax.Array) -> None:
    allowed = TOLERANCE * float(abs(expected).max())
    np.testing.assert_allclose(actual, expected, rtol=0, atol=allowed, equal_nan=False)


def main(_: Sequence[str]) -> None:
    graph = training.load(_NEIGHBOURS.value)
    batch = {
        "features": graph.features,
        "senders": graph.senders,
        "receivers": graph.receivers.ids,
        "labelled": graph.splits["train"],
        "labels": graph.labels[graph.splits["train"]],
    }
    widths = graph.features.shape[1], _HIDDEN.value, int(graph.labels.max()) + 1
    weights = message_passing.initialise(jax.random.key(flags.FLAGS.seed), *widths)
    print(f"A row for each edge takes {len(graph.senders) * _HIDDEN.value * 4 / MIB:.1f} MiB.")

    step = jax.value_and_grad(message_passing.loss)
    before = jax.jit(step)
    after = js.accelerate(step)  # the only change

    actual, expected = after(weights, batch), before(weights, batch)
    jax.tree.map(assert_close, actual, expected)
    print(
        f"The loss and the gradients agree: the loss is {actual[0]:.5f}, and was {expected[0]:.5f}."
    )

    for name, function in (("jax.jit", before), ("js.accelerate", after)):
        times = [seconds(function, weights, batch) for _ in range(flags.FLAGS.steps)]
        memory = function.lower(weights, batch).compile().memory_analysis().temp_size_in_bytes
        print(
            f"{name:14} step {1e3 * statistics.median(times):.1f} ms, "
            f"temporary memory {memory / MIB:.1f} MiB"
        )


if __name__ == "__main__":
    app.run(main)
