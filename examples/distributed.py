"""Trains a graph attention network with its edges split over processes, and then in one process.

The processes meet on loopback through `jax.distributed`. Each computes on its share of the edges.
The model is that of `gat.py`, unchanged: the sharding of the edges is all that differs.
"""

import re
import socket
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

import gat
import jax
import numpy as np
import training
from absl import app, flags
from jax.sharding import PartitionSpec

import jaxscatter as js

flags.adopt_module_key_flags(gat)
_PROCESSES = flags.DEFINE_integer("processes", 2, "How many share the edges.", lower_bound=2)
_RANK = flags.DEFINE_integer("rank", None, "Set for each worker by the first process.")
_ADDRESS = flags.DEFINE_string("address", None, "Likewise: where the workers meet.")
LEARNING_RATE = 5


def with_edges_split(graph: training.Graph) -> training.Graph:
    """Pads the edges to a multiple of the devices with an id past the last node."""
    nodes = graph.receivers.num_segments

    def split(ids: np.ndarray, padding: int) -> jax.Array:
        padded = np.pad(ids, (0, -len(ids) % jax.device_count()), constant_values=padding)
        return jax.device_put(padded, PartitionSpec("edges"))

    receivers = js.Segments.from_ids(split(graph.receivers.ids, nodes), nodes)
    return graph._replace(senders=split(graph.senders, 0), receivers=receivers)


def train() -> None:
    graph = jax.device_get(training.load())
    shapes = gat.shapes(graph)
    keys = jax.random.split(jax.random.key(flags.FLAGS.seed), len(shapes))
    weights = jax.device_get(tuple(map(jax.nn.initializers.glorot_uniform(), keys, shapes)))

    def loss(weights: Any, graph: training.Graph) -> jax.Array:
        nodes = graph.splits["train"]
        scores = jax.nn.log_softmax(gat.logits(gat.with_jaxscatter, weights, graph, (None, None)))
        return -js.gather(scores[nodes], graph.labels[nodes, None], axis=1).mean()

    @jax.jit
    def descend(weights: Any, graph: training.Graph) -> Any:
        value, gradients = jax.value_and_grad(loss)(weights, graph)
        return jax.tree.map(lambda w, g: w - LEARNING_RATE * g, weights, gradients), value

    with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("edges",))):
        graph = with_edges_split(graph)
        step = descend.lower(weights, graph).compile()
        for _ in range(flags.FLAGS.steps):
            weights, value = step(weights, graph)
    collectives = sorted(set(re.findall(r" (all-[a-z]+|collective-[a-z]+)", step.as_text())))
    if jax.process_index() == 0:
        print(
            f"Edges on {jax.device_count()} device(s): loss {value:.6f}, collectives {collectives}"
        )


def main(_: Sequence[str]) -> None:
    jax.config.update("jax_platforms", "cpu")
    if _RANK.value is not None:
        jax.distributed.initialize(
            _ADDRESS.value,
            _PROCESSES.value,
            _RANK.value,
            coordinator_bind_address=_ADDRESS.value,
            cluster_detection_method="deactivate",
        )
        train()
        return
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = f"127.0.0.1:{unused.getsockname()[1]}"
    command = [sys.executable, *sys.argv, f"--address={address}"]
    workers = [subprocess.Popen([*command, f"--rank={n}"]) for n in range(_PROCESSES.value)]
    if [worker for worker in workers if worker.wait()]:
        sys.exit("A worker failed.")
    train()


if __name__ == "__main__":
    app.run(main)
