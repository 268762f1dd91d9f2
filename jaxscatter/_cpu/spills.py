"""Emits the step that moves a long sum's total aside at each of `_samples`' ordinals."""

from collections.abc import Sequence

import jax
import numpy as np
from llvmlite import ir

from jaxscatter._cpu.arithmetic import INT32, POINTER, WORD, Arithmetic
from jaxscatter._cpu.formats import BUFFER, SLAB
from jaxscatter._cpu.rows import Rows
from jaxscatter._samples import BLOCK, place_in_block


class Spills(Rows):
    """Rows that can be spilled. The kernel's last three buffers are `Kernel.spilling`."""

    def rewind_samples(self) -> None:
        """Forgets the next sample if a loop starts before the ordinal that it was sought from."""
        if self.kernel.spilling:
            earlier = self.builder.icmp_signed(
                "<", self._ordinal(), self.word(SLAB.next_sample_from)
            )
            with self.builder.if_then(earlier):
                self.builder.store(WORD(0), self.word_address(SLAB.next_sample))

    def spill_at_sample(self) -> None:
        """Ordinals ascend along a loop, so until the next sample one comparison is enough.

        Inlined, `spill` would take registers from the loop around it. It is given the original
        slab, so that the private one can stay in registers.
        """
        builder = self.builder
        with builder.if_then(self.reaches_sample(), likely=False):
            original = builder.inttoptr(self.word(SLAB.original), POINTER)
            arguments = [original, *self.counters, self.position]
            upcoming = builder.call(builder.module.get_global("spill"), arguments)
            builder.store(upcoming, self.word_address(SLAB.next_sample))
            builder.store(self._following(), self.word_address(SLAB.next_sample_from))

    def spill(self) -> ir.Value:
        """Spills the row if this value is a sample, and returns the ordinal of the next sample."""
        builder, spills = self.builder, len(self.kernel.buffers) - 3
        ordinal, output = self._ordinal(), self.kernel.operands[0]

        def chunk(arithmetic: Arithmetic, start: ir.Value) -> Sequence[ir.Value]:
            total = arithmetic.load(self.element(0, start), output.dtype, repeats=False)
            builder.store(total, self.element(spills, start), align=1)
            return [arithmetic.load(self.word_address(SLAB.fill), output.dtype, repeats=True)]

        self.sample = builder.udiv(ordinal, WORD(BLOCK))
        own, later = (self._sampled(builder.add(self.sample, WORD(n))) for n in range(2))
        with builder.if_then(builder.icmp_signed("==", ordinal, own)):
            noted = ir.IntType(8 * self.kernel.buffers[spills + 1].dtype.itemsize)
            builder.store(builder.trunc(self.position, noted), self.address(spills + 1))
            with self.each_piece():
                self.write_piece(chunk)
        return builder.select(builder.icmp_signed("<=", self._following(), own), own, later)

    def values_before_sample(self) -> ir.Value:
        """In a loop along the updates."""
        return self.builder.sub(self.word(SLAB.next_sample), self._ordinal())

    def _following(self) -> ir.Value:
        """The ordinal at the loop's next turn, which is the same one in a loop over lanes."""
        step = self.field(len(self.kernel.buffers) - 1, BUFFER.inner)
        return self.builder.add(self._ordinal(), step)

    def _ordinal(self) -> ir.Value:
        return self.builder.ptrtoint(self.address(len(self.kernel.buffers) - 1), WORD)

    def reaches_sample(self) -> ir.Value:
        return self.builder.icmp_signed(">=", self._ordinal(), self.word(SLAB.next_sample))

    def _sampled(self, block: ir.Value) -> ir.Value:
        """The ordinal of a block's sample."""
        builder, jaxpr = self.builder, jax.make_jaxpr(place_in_block)(np.uint32(0)).jaxpr
        (place,) = Arithmetic(builder, 1).evaluate(jaxpr, [self.vector([block], INT32)])
        place = builder.zext(builder.extract_element(place, WORD(0)), WORD)
        return builder.add(builder.mul(block, WORD(BLOCK)), place)
