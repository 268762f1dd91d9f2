"""Reads the tables of docs/porting.md, and evaluates their cells."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np

from tests.support import ROOT
from tests.support.torch_support import floats, integers

_OUTCOME = re.compile(r"(?:`(?P<call>[^`]+)` )?(?P<verb>gives|raises) `(?P<result>[^`]+)`")


@dataclasses.dataclass(frozen=True)
class Cell:
    """A call, and the result or the name of the error if the guide states one."""

    call: str
    stated: object = None

    @property
    def library(self):
        return re.search(r"(\w+)\.", self.call)[1]


@dataclasses.dataclass(frozen=True)
class Row:
    section: str
    theirs: Cell
    ours: Cell


def _outcome(text, same_call=None):
    call, verb, result = _OUTCOME.fullmatch(text).groups()
    return Cell(call or same_call, evaluate(result, {}) if verb == "gives" else result)


def read_rows():
    """Every row of every table that has a call in it."""
    for section in (ROOT / "docs" / "porting.md").read_text().split("\n## ")[1:]:
        name = section.partition("\n")[0]
        for line in re.findall(r"^\| (.*`.*) \|$", section, re.M):
            cells = line.split(" | ")
            if len(cells) == 3:
                theirs = _outcome(cells[1])
                yield Row(name, theirs, _outcome(cells[2], theirs.call))
            elif "(" in line:
                yield Row(name, *(Cell(re.fullmatch("`([^`]+)`", cell)[1]) for cell in cells))


def _variables():
    """There are duplicates and untouched positions, and no two axes of `x` are alike."""
    tuples = integers(4, 5, 4, 2)
    return {
        "x": floats(6, 4, 2),
        "u": floats(5, 4, 2),
        "i": np.array([3, 0, 3, 1, 3]),
        "e": integers(3, 5, 4, 2),
        "t": tuples,
        "c": np.moveaxis(tuples, -1, 0).copy(),
        "rows": tuples[..., 0],
        "columns": tuples[..., 1],
        "batched": integers(4, 6, 3, 1),
        "indptr": np.array([0, 2, 2, 4]),
        "lengths": np.array([2, 0, 3]),
    }


def jax_grad(function, x):
    return jax.grad(lambda x: function(x).sum())(jnp.array(x))


def evaluate(call, libraries, convert=np.asarray):
    """The result as an array, or the name of the error. A call that works in place gives `x`."""
    names = {name: convert(array) for name, array in _variables().items()}
    names |= {"n": 5, "shape": (6, 4, 2), "nan": np.nan, "inf": np.inf}
    names |= {"jax": jax, "jnp": jnp, "np": np, "grad": jax_grad, **libraries}
    try:
        result = eval(call, names)
    except Exception as error:
        return type(error).__name__
    return np.asarray(names["x"] if result is None else result).astype(float)
