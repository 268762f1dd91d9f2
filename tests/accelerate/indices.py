"""Index arrays: given, shared between calls, or computed by the program."""

import enum
import math

import numpy as np

from tests.accelerate.builder import require
from tests.accelerate.prelude import DTYPES


class Range(enum.IntEnum):
    """What an index may hold. Each kind includes those before it."""

    VALID = 0
    PADDED = 1  # also -1 and the length
    ANY = 2


def index_dtype(b):
    wide = ["i64"] * 8 + ["u64"] * 2 if b.x64 else []
    dtype = b.pick(*["i32"] * 10, "i8", "i16", "u8", "u16", "u32", *wide)
    b.note(f"index dtype: {dtype}")
    return dtype


def given(b, length, shape, allowed, dtype=None):
    dtype = dtype or index_dtype(b)
    limits = np.iinfo(DTYPES[dtype])
    require(length or allowed)
    bad = [-1, length] if allowed else []
    if allowed == Range.ANY:
        far = [limits.min, limits.max, 2**8, 2**16 + 1, 2**32 + 1, 1 - 2**32]
        bad += [-1, length, -2, -length, -length - 1, length + 1, length + 50, *far]
    bad = [i for i in bad if limits.min <= i <= limits.max]
    if bad:
        b.note("index: padding" if allowed == Range.PADDED else "index: out of range")
    # Leaving rows out makes empty segments, hot positions and rows that nothing reads.
    rows = range(min(length, limits.max + 1))
    rows = b.pick(rows, rows, rows, rows[1:], rows[:-1], rows[1:-1], rows[-2:]) or rows or bad

    def sample():
        drawn = [b.pick(*(bad if bad and b.chance(0.25) else rows)) for _ in np.ndindex(shape)]
        return np.array(drawn, DTYPES[dtype]).reshape(shape)

    return b.input("i", shape, dtype, sample, shape)


def distinct(b, length, shape):
    """No position comes twice, so long as those out of range are dropped."""
    size = math.prod(shape)

    def sample():
        drawn = b.numbers.permutation(max(length + b.bad_indices, size))[:size]
        from_end = (drawn < length) & (b.numbers.random(size) < 0.2)
        return (drawn - length * from_end).reshape(shape)

    return b.input("i", shape, b.pick("i32", "i32", "i16"), sample, shape)


def computed(b, length, shape, allowed):
    size = math.prod(shape)
    require(length)

    def source(shape=shape, length=length, allowed=allowed):
        return given(b, length, shape, allowed, "i32")

    def from_data():
        usable = [v for v in b.values if v.lead == shape and v.exact and not v.complex]
        require(usable)
        return f"{b.cast(b.fit(b.pick(*usable), ()), 'i32')} % {length}"

    def masked():
        require(allowed)
        return f"jnp.where({b.data(shape, (), 'boolean')}, {source()}, {b.pick(-1, length)})"

    def repeated():
        counts = source((length,), 4, Range.VALID)
        ids = f"jnp.repeat(jnp.arange({length}), {counts}, total_repeat_length={size})"
        return f"{ids}.reshape({shape})"

    options = {
        "arithmetic": lambda: f"({index(b, length, shape)} * 3 + 1) % {length}",
        "gathered": lambda: f"{source((5,))}[{index(b, 5, shape)}]",
        "reshaped": lambda: f"{source((size,))}.reshape({shape})",
        "flattened": lambda: f"{source((1, size, 1))}.ravel().reshape({shape})",
        "row of an edge list": lambda: f"{source((2, *shape))}[{b.pick(0, 1)}]",
        "column of an edge list": lambda: f"{source((*shape, 2))}[..., {b.pick(0, 1)}]",
        "sorted": lambda: f"jnp.sort({source()}, axis=0)",
        "reversed": lambda: f"{index(b, length, shape, allowed)}[::-1]",
        "iota": lambda: f"jnp.arange({size}).reshape({shape}) // 2 % {length}",
        "broadcast": lambda: f"jnp.broadcast_to({source(shape[1:])}, {shape})",
        "from data": from_data,
        "masked": masked,
        "repeated": repeated,
    }
    return b.let(b.choose("index", options)(), shape, prefix="i")


def index(b, length, shape, allowed=Range.ANY):
    if not b.bad_indices and length:
        allowed = Range.VALID
    known = [i for i, n, r in b.indices if (n, i.shape) == (length, shape) and r <= allowed]
    if known and b.chance(0.4):
        b.note("index: used again")
        return b.pick(*known)
    allowed = Range(min(allowed, b.pick(1, 2, 2))) if length else allowed
    made = b.attempt(computed, length, shape, allowed) if b.chance(0.2) else None
    made = made or given(b, length, shape, allowed)
    b.indices.append((made, length, allowed))
    b.note(f"index axes: {len(shape)}")
    return made
