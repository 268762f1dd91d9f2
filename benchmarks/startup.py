"""Times the import and the first call in fresh processes, with an empty and a filled cache."""

import compileall
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence

import numpy as np
from absl import app, flags

import jaxscatter

_ROUNDS = flags.DEFINE_integer("rounds", 5, "How many times each is measured.")
_PROGRAM = """
import time
import jax, jax.numpy as jnp

def seconds(function):
    start = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - start

imported = seconds(lambda: __import__("jaxscatter"))
import jaxscatter as js
x, ids = jnp.ones((100_000, 64)), jnp.arange(100_000) % 50_000
builtin = seconds(lambda: jax.jit(jax.ops.segment_sum, static_argnums=2)(x, ids, 50_000))
print(imported, seconds(lambda: js.segment_sum(x, ids, 50_000)) - builtin)
"""


def _run(cache: str) -> list[float]:
    environment = {**os.environ, "JAXSCATTER_CACHE_DIR": cache}
    output = subprocess.check_output([sys.executable, "-c", _PROGRAM], env=environment)
    return list(map(float, output.split()))


def main(_: Sequence[str]) -> None:
    compileall.compile_dir(jaxscatter.__path__[0], quiet=1)  # as installing it does
    samples = []
    for _round in range(_ROUNDS.value):
        with tempfile.TemporaryDirectory() as cache:
            samples.append([_run(cache)[1], *_run(cache)])
    empty, imported, filled = np.median(samples, 0)
    print(f"import jaxscatter after jax: {1e3 * imported:.0f} ms")
    print(f"extra time on a first call: {empty:.2f} s with an empty cache, {filled:.2f} s filled")


if __name__ == "__main__":
    app.run(main)
