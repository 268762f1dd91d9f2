"""The segment operations by name."""

from functools import partial

import jaxscatter as js

SMOOTH = ("sum", "prod", "min", "max", "mean", "var", "std", "logsumexp", "softmax", "log_softmax")
NAMES = (*SMOOTH, "argmin", "argmax")


def segment(name, implementation):
    return partial(getattr(js, f"segment_{name}"), implementation=implementation)
