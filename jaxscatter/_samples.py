"""A fixed sample of a lane's updates, by which long sums are cut into short ones.

A float32 sum of n terms can be off by n * 2**-24 of their magnitudes, so no more than about a
thousand may be added in a row. The sample has one update from each block of `BLOCK`, at a place
that looks random. Whatever the pattern of the indices, a position is then sampled about once for
every `BLOCK` of its updates, and the chance that 1,600 pass with no sample is 4 in a million. A
sum that starts afresh at each sample is short, and the partial sums are fewer by a factor of
`BLOCK`, so adding them up is the same problem in small. Nothing is counted, and the sample depends
on the ordinals alone.
"""

import jax
import numpy as np
from jax import lax

from jaxscatter._layout import Layout, Shape

LONGEST_PLAIN_SUM = 1024
BLOCK = 128


def partial_sums_shape(layout: Layout) -> Shape:
    return layout.with_middle(layout.values, ((layout.updates + BLOCK - 1) // BLOCK,))


def scrambled(x: jax.Array) -> jax.Array:
    """A hash of uint32 values whose high bits have no pattern."""
    for odd in (0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35):
        x = lax.mul(lax.bitwise_xor(x, lax.shift_right_logical(x, np.uint32(15))), np.uint32(odd))
    return x


def place_in_block(block: jax.Array) -> jax.Array:
    return lax.shift_right_logical(scrambled(block), np.uint32(33 - BLOCK.bit_length()))
