"""Writes the files that tests/test_stored.py opens, into a folder for the release that is imported.

The files stand for what users have stored, so never rewrite a folder. To add one, put a release on
the path and run this with the oldest supported JAX: `python tests/stored/generate.py 0.1.0`.
"""

import pathlib
import pickle
import sys

import jax
import numpy as np

import jaxscatter as js


def artifacts():
    edges, nodes, width = jax.export.symbolic_shape("e, n, f")
    data, ids = jax.ShapeDtypeStruct((edges, width), "f4"), jax.ShapeDtypeStruct((edges,), "i4")
    table, weights = jax.ShapeDtypeStruct((nodes, width), "f4"), data.update(shape=(edges,))
    six_rows = jax.ShapeDtypeStruct((6, 2), "f4")

    def on_ids(data, ids):
        return js.segment_sum(data, ids, 4), js.segment_max(data, ids, 4, fill_value=0)

    def on_segments(data, segments):
        return js.segment_sum(data, segments), js.segment_max(data, segments, fill_value=0)

    def messages(table, weights, sources, ids):
        return js.gather_reduce(table, sources, ids, 4, weights=weights)

    def messages_on_segments(table, weights, sources, segments):
        return js.gather_reduce(table, sources, segments, weights=weights)

    unsorted, ascending = (prepared()[name] for name in ("unsorted", "ascending"))
    edge_list = six_rows, np.zeros(6, "f4"), np.zeros(6, "i4")
    return {
        "ids": (on_ids, data, ids),
        "unsorted": (on_segments, six_rows, unsorted),
        "ascending": (on_segments, six_rows, ascending),
        "gather_reduce": (messages, table, weights, ids, ids),
        "gather_reduce_unsorted": (messages_on_segments, *edge_list, unsorted),
    }


def prepared():
    return {
        "unsorted": js.Segments.from_ids([3, 0, -1, 3, 1, 0], 4),
        "ascending": js.Segments.from_ids([0, 0, 1, 3, 3, 4], 4),
        "offsets": js.Segments.from_offsets([1, 3, 3, 4, 5], 6),
        "unsorted_large_id": js.Segments.from_ids([3, 9, 0, 3, 1, 0], 4),
        "ascending_large_id": js.Segments.from_ids([0, 0, 1, 3, 3, 9], 4),
    }


if __name__ == "__main__":
    folder = pathlib.Path(__file__).parent / sys.argv[1]
    folder.mkdir()
    jax.config.update("jax_traceback_in_locations_limit", 0)  # keeps local paths out of the files
    for name, (function, *arguments) in artifacts().items():
        exported = jax.export.export(jax.jit(function), platforms=("cpu", "cuda"))(*arguments)
        (folder / f"{name}.exported").write_bytes(exported.serialize(vjp_order=1))
    for name, segments in prepared().items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(segments))
