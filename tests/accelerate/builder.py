"""Writes a program a line at a time, and tracks which values rounding cannot change.

Each line is traced as it is written, so shapes and dtypes come from JAX and a line that JAX refuses
is taken back. Inputs are small multiples of a power of two. Their sums and products are then exact
in any order, until they outgrow the dtype, and only exact values may meet a discontinuity.
"""

import contextlib
import dataclasses
import math
import textwrap
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from tests.accelerate.prelude import DTYPES, NAMES

DTYPE_NAMES = {np.dtype(dtype): name for name, dtype in DTYPES.items()}
PRECISION = {"f16": 11, "bf16": 8, "f32": 24, "f64": 53, "c64": 24, "c128": 53}
NARROW = ("f16", "bf16")


class Unsuitable(Exception):
    """The step does not apply to this value."""


def require(condition):
    if not condition:
        raise Unsuitable


@dataclasses.dataclass(frozen=True)
class Scale:
    """Finite entries are multiples of `grid` up to `bound`. A grid of 0 means they are rounded."""

    typical: float = 1.0
    bound: float = 1.0
    grid: float = 0.0

    def __add__(self, other):
        typical = math.hypot(self.typical, other.typical)
        return Scale(typical, self.bound + other.bound, min(self.grid, other.grid))

    def __mul__(self, other):
        return Scale(self.typical * other.typical, self.bound * other.bound, self.grid * other.grid)

    def __or__(self, other):
        typical = max(self.typical, other.typical)
        return Scale(typical, max(self.bound, other.bound), min(self.grid, other.grid))

    def summed(self, terms, positions=1):
        spread = max(terms / max(positions, 1), 1) ** 0.7
        return Scale(self.typical * spread, self.bound * max(terms, 1), self.grid)

    def rounded(self):
        return Scale(self.typical, self.bound)


def constant(number):
    return Scale(number, number, 1 / float(number).as_integer_ratio()[1])


ROUNDED = Scale()
DATA = Scale(1.0, 2.0, 0.25)


@dataclasses.dataclass(frozen=True)
class Value:
    name: str
    shape: tuple[int, ...]
    dtype: str
    lead: tuple[int, ...]  # the axes that count edges or nodes
    scale: Scale

    def __str__(self):
        return self.name

    @property
    def row(self):
        return self.shape[len(self.lead) :]

    @property
    def inexact(self):
        return self.dtype in PRECISION

    @property
    def complex(self):
        return self.dtype.startswith("c")

    @property
    def floating(self):
        return self.inexact and not self.complex

    @property
    def exact(self):
        return not self.inexact or self.scale.grid > 0


@dataclasses.dataclass(frozen=True)
class Input:
    name: str
    sample: Callable  # gives another array each time, for the lanes of a vmap
    captured: bool


class Builder:
    """Must be used while JAX is tracing."""

    def __init__(self, random, *, x64, derivatives):
        self.random = random
        self.numbers = np.random.default_rng(random.getrandbits(64))
        self.x64 = x64
        self.derivatives = derivatives
        self.poisoned = self.chance(0.15)
        self.bad_indices = self.chance(0.5)
        self.namespace = dict(NAMES)
        self.lines, self.inputs, self.features = [], [], []
        self.values, self.indices, self.tables = [], [], []
        self.dtypes = set()
        self.names = 0
        self.nested = False

        self.nodes = self.pick(*[3, 4, 5, 6, 7] * 6, 0, 1, 1, 2, 2, 130, 260)
        self.width = self.pick(*[2, 3, 4] * 6, *[16, 19] * 4, 0, 1, 1, 1, 9, 33)
        self.edges = self.edge_shape()
        if self.chance(0.15):
            self.nodes = self.width = self.pick(2, 3, 4, 5)
            self.edges = (self.nodes,) * self.pick(1, 1, 1, 2)
            self.note("sizes: coinciding")

    def pick(self, *options):
        return self.random.choice(options)

    def chance(self, probability):
        return self.random.random() < probability

    def note(self, feature):
        self.features.append(feature)

    def choose(self, group, options):
        """One of the options' values, counted under its key."""
        key = self.pick(*options)
        self.note(f"{group}: {key}")
        return options[key]

    def edge_shape(self):
        axes = self.pick(*[1] * 18, *[2] * 5, 0)
        if axes == 1:
            return (self.pick(0, 1, 2, 3, 5, 7, 8, 11, 12, 13, *[16, 17, 20, 31, 32, 37] * 2),)
        if axes == 2:
            return self.pick(2, 3, 5, min(self.nodes, 7), 16, 19), self.pick(1, 2, 3, 4)
        return ()

    def row_shape(self):
        return self.pick((), (), *[(self.width,)] * 6, (2, self.width), (self.width, self.width))

    def dtype(self, inexact=False):
        options = ["f32"] * 14 + ["f16", "bf16", "c64"]
        if self.x64:
            options = ["f32"] * 3 + ["f64"] * 6 + ["c128"] * 2 + ["bf16"]
        if not inexact:
            options += ["boolean"] * 2 + ["i32", "i8", "i16", "u8", "u16", "u32"]
            options += ["i64", "u64"] * 2 * self.x64
        return self.pick(*options)

    def name(self, prefix):
        self.names += 1
        return f"{prefix}{self.names}"

    def run(self, text):
        exec(text, self.namespace)
        self.lines.append(text)

    def describe(self, name, lead, scale):
        array = self.namespace[name]
        dtype = DTYPE_NAMES[array.dtype]
        require(array.shape[: len(lead)] == lead and array.size <= 5000)
        # One spare bit, for the complex product's two terms.
        if dtype in PRECISION and scale.bound > scale.grid * 2 ** (PRECISION[dtype] - 1):
            scale = scale.rounded()
        if dtype == "f16" and (scale.grid < 2**-14 or scale.bound > 2**15):
            scale = scale.rounded()
        self.dtypes.add(dtype)
        return Value(name, array.shape, dtype, lead, scale if dtype in PRECISION else DATA)

    def let(self, expression, lead, scale=DATA, prefix="v"):
        name = self.name(prefix)
        self.run(f"{name} = {expression}")
        return self.describe(name, lead, scale)

    def then(self, value, expression, scale=None):
        return self.let(expression, value.lead, scale or value.scale)

    def input(self, prefix, shape, dtype, sample, lead=(), scale=DATA):
        name = self.name(prefix)

        def typed():
            return np.asarray(sample()).astype(DTYPES[dtype])

        self.inputs.append(Input(name, typed, captured=self.chance(0.1)))
        self.namespace[name] = jnp.zeros(shape, DTYPES[dtype])
        return self.describe(name, lead, scale)

    def data(self, lead, row, dtype, prefix="x"):
        shape, numbers = lead + row, self.numbers
        poisons = [np.nan, np.inf, -np.inf] if self.poisoned and self.chance(0.6) else []
        extreme = self.chance(0.3)

        def sample():
            if dtype == "boolean":
                return numbers.random(shape) < 0.5
            if dtype not in PRECISION:
                limits = np.iinfo(DTYPES[dtype])
                low, high = (limits.min, limits.max) if extreme else (max(limits.min, -4), 6)
                return numbers.integers(low, high, shape, DTYPES[dtype], endpoint=True)
            array = np.array(numbers.integers(-7, 8, shape) / 4)
            if dtype.startswith("c"):
                array = np.array(array + 1j * numbers.integers(-3, 4, shape) / 4)
            if poisons and array.size:
                # The end rows are what a clamped index reads, and what padding is put in.
                place = numbers.choice([0, array.size - 1, numbers.integers(array.size)])
                array.flat[place] = numbers.choice(poisons)
                if lead and numbers.random() < 0.4:
                    array[numbers.integers(lead[0])] = numbers.choice(poisons)
            return array

        if poisons and dtype in PRECISION:
            self.note("data: NaN or infinity")
        return self.input(prefix, shape, dtype, sample, lead)

    def scalar(self):
        name = self.name("s")
        self.inputs.append(Input(name, lambda: self.pick(-1.5, 0.5, 0.75, 1.25), captured=False))
        self.namespace[name] = jnp.full((), 1.0)
        return name

    def cast(self, value, dtype):
        if value.dtype == dtype:
            return value
        if value.complex and not dtype.startswith("c"):
            return self.cast(self.then(value, f"{value}.{self.pick('real', 'imag')}"), dtype)
        if value.inexact and dtype not in PRECISION:
            require(value.exact)
            # What a float becomes outside an integer's range is unspecified.
            return self.then(
                value, f"jnp.where(abs({value}) < 99, abs({value}), 1).astype({dtype})"
            )
        if not value.inexact and dtype in PRECISION and value.dtype != "boolean":
            return self.then(value, f"({value} % 3).astype({dtype})")
        return self.then(value, f"{value}.astype({dtype})")

    def fit(self, value, row):
        """The value with another shape of row."""
        if value.row == row:
            return value
        flat = f"{value}.reshape({(*value.lead, math.prod(value.row))})"
        if value.row:
            total = "any(-1)" if value.dtype == "boolean" else f"sum(-1, dtype={value.dtype})"
            value = self.then(value, f"{flat}.{total}", value.scale.summed(math.prod(value.row)))
        if not row:
            return value
        axes = tuple(range(len(value.lead)))
        return self.then(value, f"lax.broadcast_in_dim({value}, {value.lead + row}, {axes})")

    def tame(self, value):
        """Keeps magnitudes near 1, where one tolerance suits every term."""
        if not value.inexact or value.scale.typical < (2 if value.dtype in NARROW else 4):
            return value
        factor = 2.0 ** -round(math.log2(value.scale.typical))
        return self.then(value, f"{value} * {factor}", value.scale * constant(factor))

    def untied(self, value):
        """A value whose order, and so the derivative of its extremes, survives rounding."""
        require(not value.complex)
        if value.exact or not self.derivatives:
            return value
        require(not self.dtypes.intersection(NARROW))
        shape = value.shape
        noise = self.input("noise", shape, value.dtype, lambda: self.numbers.uniform(-1, 1, shape))
        self.note("data: ties broken by noise")
        return self.then(value, f"{value} + {noise}", value.scale + ROUNDED)

    def attempt(self, step, *arguments):
        """The step's result, or None with nothing written."""
        logs = self.lines, self.inputs, self.features, self.values, self.indices, self.tables
        lengths, dtypes = [len(log) for log in logs], set(self.dtypes)
        try:
            return step(self, *arguments)
        except Unsuitable, TypeError, ValueError, IndexError, ArithmeticError, Warning:
            for log, length in zip(logs, lengths, strict=True):
                del log[length:]
            self.dtypes = dtypes
            return None

    def apply(self, steps, *arguments):
        for _ in range(12):
            if (value := self.attempt(self.pick(*steps), *arguments)) is not None:
                value = self.tame(value)
                self.values.append(value)
                return value
        raise Unsuitable

    @contextlib.contextmanager
    def scope(self):
        pools = self.values, self.indices, self.tables
        lengths, nested, self.nested = [len(pool) for pool in pools], self.nested, True
        try:
            yield
        finally:
            self.nested = nested
            for pool, length in zip(pools, lengths, strict=True):
                del pool[length:]

    def define(self, argument, body):
        """Writes a local function of one value, and returns its name and its result."""
        name, start = self.name("g"), len(self.lines)
        parameter = dataclasses.replace(argument, name=self.name("a"))
        self.namespace[parameter.name] = self.namespace[argument.name]
        with self.scope():
            result = body(parameter)
        text = textwrap.indent("\n".join([*self.lines[start:], f"return {result}"]), "    ")
        del self.lines[start:]
        self.run(f"def {name}({parameter}):\n{text}")
        return name, result
