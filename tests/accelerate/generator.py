"""Random programs made of layers: gathers, work on the edges, and scatters."""

import dataclasses
import math
import textwrap

import jax
import numpy as np

from tests.accelerate.builder import ROUNDED, Builder, Input, Unsuitable, Value, require
from tests.accelerate.indexing import GATHERS, SCATTERS
from tests.accelerate.prelude import NAMES
from tests.accelerate.rows import MIXING_STEPS, ROW_STEPS, arithmetic


@dataclasses.dataclass(frozen=True)
class Program:
    text: str
    arguments: list[Input]
    constants: dict[str, np.ndarray]
    results: list[Value]
    dtypes: set[str]
    features: set[str]

    def function(self):
        """A new function each time, so that no side sees another's traces."""
        # The constants become JAX arrays, as a traced index cannot index NumPy's.
        lines = "".join(f"    {name} = jnp.asarray(_{name})\n" for name in self.constants)
        namespace = NAMES | {f"_{name}": array for name, array in self.constants.items()}
        exec(self.text.replace("\n", "\n" + lines, 1), namespace)
        return namespace["f"]


def edge_step(b, v):
    if not b.nested and b.chance(0.08):
        return b.apply([call, call, loop, branch], v, edge_step)
    return b.apply(MIXING_STEPS if b.chance(0.17) else ROW_STEPS, v)


def gather(b, x):
    if not b.nested and b.chance(0.04):
        return b.apply([call], x, gather)
    return b.apply(GATHERS, x)


def scatter(b, v):
    if not b.nested and b.chance(0.04):
        return b.apply([call], v, scatter)
    return b.apply(SCATTERS, v)


def new_table(b):
    if b.chance(0.03):
        b.note("data: weakly typed table")
        return b.let(f"jnp.full({(b.nodes, *b.row_shape())}, {b.scalar()})", (b.nodes,))
    return b.data((b.nodes,), b.row_shape(), b.dtype(inexact=bool(b.derivatives)))


def messages(b, x):
    """A value on the edges, from a value on the nodes."""
    if b.chance(0.12):
        x = b.apply(ROW_STEPS, x)
        b.note("chain: work on the table")
    b.tables.append(x)
    v = gather(b, x)
    if b.chance(0.3):
        b.note("chain: several gathers")
        gather(b, b.pick(x, *b.tables) if b.chance(0.7) else new_table(b))
        v = b.tame(b.attempt(arithmetic, v) or v)
    for _ in range(b.pick(0, 1, 1, 1, 2, 2, 3) if len(b.lines) < 8 else b.pick(0, 1)):
        v = edge_step(b, v)
    return v


def layer(b, x):
    return scatter(b, messages(b, x))


def like(b, v, model):
    require(v.lead == model.lead)
    return b.tame(b.fit(b.cast(v, model.dtype), model.row))


def call(b, v, body):
    name, result = b.define(v, lambda a: body(b, a))
    options = {
        "jit": f"jax.jit({name})",
        "jit in jit": f"jax.jit(jax.jit({name}))",
        "checkpoint": f"jax.checkpoint({name})",
        "checkpoint with a policy": (
            f"jax.checkpoint({name}, policy=jax.checkpoint_policies.dots_saveable)"
        ),
    }
    return b.then(result, f"{b.choose('call', options)}({v})")


def loop(b, v, body):
    # A later turn sees other values than the first, so nothing is known to be exact.
    require(not v.complex)
    v = dataclasses.replace(v, scale=v.scale.rounded() | ROUNDED)

    def turn(a):
        result = like(b, body(b, a), v)
        return b.then(result, f"jnp.tanh({result})", ROUNDED) if v.inexact else result

    name, _ = b.define(v, turn)
    options = {
        "scan": f"lax.scan(lambda c, _: ({name}(c), None), {v}, length=2)[0]",
        "scan with outputs": f"lax.scan(lambda c, _: ({name}(c),) * 2, {v}, length=2)[1][-1]",
        "map": f"lax.map({name}, jnp.stack([{v}, {v}[::-1]]))[1]",
        "fori_loop": f"lax.fori_loop(0, 2, lambda _, c: {name}(c), {v})",
    }
    if "grad" not in b.derivatives:
        turns = b.input("n", (), "i32", lambda: b.pick(0, 1, 2, 2))
        step = f"lambda c: (c[0] - 1, {name}(c[1]))"
        options["while_loop"] = f"lax.while_loop(lambda c: c[0] > 0, {step}, ({turns}, {v}))[1]"
    return b.then(v, b.choose("call", options))


def branch(b, v, body):
    name, result = b.define(v, lambda a: like(b, body(b, a), v))
    taken = b.input("p", (), "boolean", lambda: b.chance(0.75))
    options = {
        "cond": f"lax.cond({taken}, {name}, lambda a: a, {v})",
        "switch": f"lax.switch({taken}.astype(i32), [jnp.flip, {name}, lambda a: a], {v})",
    }
    return b.then(v, b.choose("call", options), v.scale | result.scale)


def energy(b, v):
    b.note("chain: ends in a plain sum")
    axes = b.pick(None, tuple(range(len(v.lead))))
    terms = math.prod(v.shape if axes is None else v.lead)
    return b.let(f"{v}.sum({axes})", (), v.scale.summed(terms))


def write(b):
    """Writes the body of a program, and returns its results."""
    x, results = new_table(b), []
    if b.chance(0.17):
        b.tables.append(x)
        x = b.apply([call, loop, loop, branch], x, layer)
        if b.chance(0.8):
            return [x]
        b.note("chain: several layers")
    else:
        while b.chance(0.17) and len(b.lines) < 8:
            x = layer(b, x)
            b.note("chain: several layers")
            if b.chance(0.3):
                b.edges = b.edge_shape()
    v = messages(b, x)
    ending = b.pick(*[scatter] * 10, energy, None)
    results.append(ending(b, v) if ending else v)
    if b.chance(0.15):
        b.note("chain: several scatters")
        results.append(scatter(b, b.pick(v, *[u for u in b.values if u.lead == v.lead])))
    if b.chance(0.1):
        b.note("chain: returns an intermediate")
        results.append(b.pick(*b.values))
    if b.chance(0.15):
        b.note("chain: work on the result")
        results[0] = b.apply(ROW_STEPS, results[0])
    return results


def draw_program(random, *, x64, derivatives):
    """A program that suits the derivatives, innermost first. Raises `Unsuitable` at a dead end."""
    b, results = Builder(random, x64=x64, derivatives=derivatives), []
    jax.eval_shape(lambda: results.extend(write(b)))
    if derivatives and not any(v.inexact for v in results):
        raise Unsuitable

    arguments = [b.inputs[0], *[i for i in b.inputs[1:] if not i.captured]]
    constants = {i.name: i.sample() for i in b.inputs if i not in arguments}
    body = "\n".join([*b.lines, f"return [{', '.join(map(str, results))}]"])
    text = f"def f({', '.join(i.name for i in arguments)}):\n{textwrap.indent(body, '    ')}"
    features = {*b.features, *(f"dtype: {dtype}" for dtype in b.dtypes)}
    for what, size in ("edges", math.prod(b.edges)), ("nodes", b.nodes), ("columns", b.width):
        if size < 2:
            features.add(f"sizes: {size} {what}")
    if math.prod(b.edges) in (5, 7, 11, 13, 17, 31, 37):
        features.add("sizes: prime edge count")
    if constants:
        features.add("data: captured constant")
    return Program(text, arguments, constants, results, b.dtypes, features)
