"""Pickles PyTorch's own float32 samples, with its results, to the path that is given.

This is a script because importing the samples freezes PyTorch's global flags.
"""

import pathlib
import pickle
import sys

import torch
from torch.testing._internal.common_methods_invocations import op_db


def plain(x):
    return x.numpy() if isinstance(x, torch.Tensor) else x


def samples(names):
    for op in op_db:
        if op.name in names:
            for sample in op.sample_inputs("cpu", torch.float32):
                arguments = (sample.input, *sample.args)
                result = getattr(torch, op.name)(*arguments, **sample.kwargs)
                yield op.name, [*map(plain, arguments)], sample.kwargs, plain(result)


if __name__ == "__main__":
    path, *names = sys.argv[1:]
    pathlib.Path(path).write_bytes(pickle.dumps(list(samples(names))))
