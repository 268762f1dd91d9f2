"""Times a program for each thing that lowering reads from emitted MLIR, with it and without."""

from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from absl import app

import jaxscatter as js
from benchmarks import harness, report
from benchmarks.inputs import Inputs
from jaxscatter._lowering import origins

_BLIND = {
    "find": lambda value, aval: origins.Origin(value, aval, aval.shape, writable=True),
    "weighted": lambda *_: None,
    "is_stored": lambda _: True,
    "may_be_in_loop": lambda: False,
}


def _programs(inputs: Inputs) -> Iterator[tuple[str, str, Any, tuple[Any, ...]]]:
    """What each depends on, its name, the function and its arguments."""
    rows, ids = inputs.values((500_000, 64)), inputs.indices((500_000,), 50_000)

    def total(x: jax.Array, ids: jax.Array) -> jax.Array:
        return js.segment_sum(x, ids, 50_000)

    yield "find", "a sum of bfloat16 rows", total, (rows.astype(jnp.bfloat16), ids)
    yield (
        "weighted",
        "a sum of weighted rows",
        lambda x, w, i: total(x * w, i),
        (rows, rows[:, :1], ids),
    )
    table = inputs.values((50_000, 256))
    yield (
        "is_stored",
        "a lookup in a scaled table",
        lambda w, i: js.gather_slices(3 * w, i),
        (table, ids[:512]),
    )

    def reads(table: jax.Array, steps: jax.Array) -> jax.Array:
        def step(state: jax.Array, own: jax.Array) -> Any:
            return jnp.tanh(state + js.gather_slices(table, own)), None

        return jax.lax.scan(step, table[: steps.shape[1]], steps)[0].sum()

    steps = inputs.indices((20, 4096), 50_000)
    yield "may_be_in_loop", "the gradient of lookups in a scan", jax.grad(reads), (table, steps)


def main(_: Sequence[str]) -> None:
    rows = []
    for reader, name, function, arguments in _programs(Inputs("uniform")):
        seeing, blind = (
            harness.jitted(lambda *xs, f=function: f(*xs), *arguments) for _ in range(2)
        )
        seeing()
        with mock.patch.object(origins, reader, _BLIND[reader]):
            blind()
        case = harness.Case({harness.OURS: seeing, "blind": blind})
        harness.check(case)
        times = harness.measure(case, 5).values()
        rows.append([f"`{reader}`", name, *(f"{1e3 * seconds:.3g}" for seconds in times)])
    print(report.table(["Reader", "Program", "With it, ms", "Without"], rows))


if __name__ == "__main__":
    app.run(main)
