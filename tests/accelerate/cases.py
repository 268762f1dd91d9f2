"""A program with its arguments and the transformations around it, drawn from a seed."""

import contextlib
import dataclasses
import functools
import re
import textwrap
import warnings

import jax
import jax.numpy as jnp
import numpy as np

from tests.accelerate.builder import require
from tests.accelerate.generator import Program, draw_program

DERIVATIVES = {
    (): 32,
    ("grad",): 34,
    ("jvp",): 14,
    ("grad", "grad"): 9,
    ("grad", "jvp"): 9,
    ("jvp", "grad"): 1,
    ("jvp", "jvp"): 1,
}
BUDGETS = (None, None, 1, 1, 1, 64, 64, 200, 512, 512, 4096)


@contextlib.contextmanager
def settings(x64):
    """The test suite's, so that a seed means the same under pytest and on the command line."""
    with (
        jax.enable_x64(x64),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("error")
        yield


@functools.cache
def quick_options():
    """Compiling is most of the cost. Not every version of XLA has the last option."""
    options = {"xla_backend_optimization_level": 0, "xla_cpu_parallel_codegen_split_count": 1}
    faster = options | {"xla_cpu_use_fusion_emitters": False}
    try:
        jax.jit(lambda x: x + 1, compiler_options=faster)(1.0)
    except jax.errors.JaxRuntimeError:
        return options
    return faster


def is_inexact(x):
    return jnp.issubdtype(jnp.result_type(x), jnp.inexact)


def direction(x, salt):
    """Fixed weights shaped like `x`. None is 0, which would hide a term."""
    numbers = np.random.default_rng(salt)
    weights = numbers.choice([-1, -0.75, -0.5, 0.5, 0.75, 1], np.shape(x))
    if jnp.iscomplexobj(x):
        weights = weights + 0.5j * numbers.choice([-1, 1], np.shape(x))
    return np.asarray(weights).astype(jnp.result_type(x))


@dataclasses.dataclass(frozen=True)
class Case:
    program: Program
    arguments: list
    layers: tuple[str, ...]  # innermost first
    varied: tuple[int, ...]  # the arguments that are differentiated
    in_axes: tuple[int | None, ...]
    curved: bool  # whether cotangents depend on the results
    keeps_values: bool
    optimised: bool
    keywords: dict

    @property
    def transformation(self):
        return functools.reduce(lambda inner, layer: f"{layer}({inner})", self.layers, "f")

    def of_varied(self, f, arguments):
        def partial(*varied):
            replaced = dict(zip(self.varied, varied, strict=True))
            return f(*[replaced.get(k, a) for k, a in enumerate(arguments)])

        return partial, [arguments[k] for k in self.varied]

    def grad(self, f, depth):
        def loss(results):
            total = 0.0
            for k, y in enumerate(filter(is_inexact, results)):
                term = y * direction(y, (depth, k))
                term = (term + term * term / 8 if self.curved else term).real
                total += term.astype(float).sum()
            return total, results

        def gradient(*arguments):
            partial, varied = self.of_varied(f, arguments)
            slopes, results = jax.grad(lambda xs: loss(partial(*xs)), has_aux=True)(varied)
            return slopes + results * self.keeps_values

        return gradient

    def jvp(self, f, depth):
        def tangent(*arguments):
            partial, varied = self.of_varied(f, arguments)
            directions = [direction(x, (depth, k)) for k, x in enumerate(varied)]
            results, tangents = jax.jvp(partial, varied, directions)
            slopes = [t for y, t in zip(results, tangents, strict=True) if is_inexact(y)]
            return slopes + results * self.keeps_values

        return tangent

    def run(self, wrap, *, jit=True, simplifies=True):
        """The results, with `wrap(f, **jit_keywords)` in the place of `accelerate`."""
        f = self.program.function()
        options = {} if self.optimised else {"compiler_options": quick_options()}
        if not simplifies:
            options = {"compiler_options": {"xla_disable_hlo_passes": "algsimp"}}
        outermost = self.layers[-1] == "accelerate"
        derivatives = 0
        for layer in self.layers:
            if layer == "accelerate":
                f = wrap(f, **(options if outermost else {}))
            elif layer == "vmap":
                f = jax.vmap(f, self.in_axes)
            else:
                f = getattr(self, layer)(f, derivatives)
                derivatives += 1
        # Only the outermost jit takes options. Without them, the transformations run eagerly.
        if jit and options and not outermost:
            f = jax.jit(f, **options)
        return jax.block_until_ready(f(*map(jax.device_put, self.arguments)))

    def widened(self):
        """The same case with float32 for the narrower floats."""

        def widen(x):
            return x.astype(np.float32) if np.asarray(x).dtype in (jnp.float16, jnp.bfloat16) else x

        program = dataclasses.replace(
            self.program,
            text=re.sub(r"\bb?f16\b", "f32", self.program.text),
            constants={name: widen(x) for name, x in self.program.constants.items()},
        )
        return dataclasses.replace(self, program=program, arguments=[*map(widen, self.arguments)])

    def saturated(self):
        """The same case with its int64 arrays clipped to the range of int32."""

        def clip(x):
            return x.clip(1 - 2**31, 2**31 - 1) if np.ndim(x) and x.dtype == np.int64 else x

        constants = {name: clip(x) for name, x in self.program.constants.items()}
        program = dataclasses.replace(self.program, constants=constants)
        return dataclasses.replace(self, program=program, arguments=[*map(clip, self.arguments)])

    def __str__(self):
        names = [i.name for i in self.program.arguments]
        lines = [f"{self.transformation} with {self.keywords}", self.program.text]
        if self.varied:
            lines.append(f"differentiated: {', '.join(names[k] for k in self.varied)}")
        if "vmap" in self.layers:
            lines.append(f"in_axes: {self.in_axes}")
        lines.append(
            f"{self.curved=}, {self.keeps_values=}, {self.optimised=}".replace("self.", "")
        )
        values = dict(zip(names, self.arguments, strict=True)) | self.program.constants
        for name, value in values.items():
            kind = f"{value.dtype}{list(value.shape)}" if hasattr(value, "dtype") else "weak"
            captured = ", captured" if name in self.program.constants else ""
            listed = textwrap.shorten(str(np.asarray(value).tolist()), 600)
            lines.append(f"{name} = {listed}  # {kind}{captured}")
        return "\n".join(lines)


def draw_layers(random):
    """Drawn once for a seed, so that redrawing favours no transformation."""
    layers = list(random.choices(list(DERIVATIVES), list(DERIVATIVES.values()))[0])
    layers.insert(random.randint(0, len(layers)), "accelerate")
    if random.random() < 0.17:
        layers.insert(random.randint(0, len(layers)), "vmap")
    return tuple(layers)


def draw_case(random, layers, x64):
    derivatives = tuple(layer for layer in layers if layer in ("grad", "jvp"))
    program = draw_program(random, x64=x64, derivatives=derivatives)
    arguments = [i.sample() for i in program.arguments]

    def subset(candidates, share):
        return [k for k in candidates if random.random() < share] or [random.choice(candidates)]

    varied = []
    if derivatives:
        floats = [k for k, a in enumerate(arguments) if is_inexact(a)]
        require(floats)
        varied = subset(floats, random.choice([0.5, 1]))
    in_axes = [None] * len(arguments)
    if "vmap" in layers:
        lanes = random.choice([1, 2, 2, 3])
        arrays = [k for k, a in enumerate(arguments) if isinstance(a, np.ndarray)]
        require(arrays)
        for k in subset(arrays, 0.5):
            in_axes[k] = random.choice([0, 0, random.randint(0, arguments[k].ndim)])
            sample = program.arguments[k].sample
            arguments[k] = np.stack([sample() for _ in range(lanes)], in_axes[k])
    budget = random.choice(BUDGETS)
    return Case(
        program,
        arguments,
        layers,
        tuple(varied),
        tuple(in_axes),
        curved=random.random() < 0.4,
        keeps_values=random.random() < 0.3,
        optimised=random.random() < 0.04,
        keywords={} if budget is None else {"budget": budget},
    )
