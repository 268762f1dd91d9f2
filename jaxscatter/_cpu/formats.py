"""The tables of 64-bit words through which Python instructs the compiled code.

A *plan* splits a call into numbered tasks. Each task runs the plan's *nests* in turn. A nest is a
loop over any number of axes, of which the task takes one block each. The driver steps through the
outer axes, and hands the last five to a compiled loop as a *slab*: three plain axes, and a row in
pieces of equal width.
"""

from jaxscatter._cpu.abi import words

SLAB_RANK = 5
MOST_RESULTS = 32
BATCH = 8  # single elements are visited this many at a time

# `grain` tasks are claimed at a time. A worker's memory is `slab_bytes` and then `tile_bytes`.
# `report` is the source of a result that tells whether any index was out of range, or 0 for none.
# The nests follow the size of each result.
PLAN = words("Plan", "tasks grain slab_bytes tile_bytes report nest_count result_bytes")
FIRST_NEST = PLAN.result_bytes + MOST_RESULTS

# After the header: the source of each buffer, the axes, and the slab's template.
NEST = words("Nest", "length buffer_count first_buffer rank slab_length sources")
# A source is the number of one of the call's arguments, `TILE`, or `RESULT - n` for result n. A
# buffer from `NOWHERE` has no memory: its address only counts.
NOWHERE, TILE, RESULT = -1, -2, -3

# A task takes block `task // divisor % blocks`. For each buffer, `moves` holds the bytes from one
# element to the next and from one block to the next. If `bounds` is not -1, the task starts and
# stops where that word of its tile and the next one say, in units of `block`.
AXIS = words("Axis", "size block divisor blocks bounds moves")
BOUNDS = words("Bounds", "positions positions_end updates updates_end")

# `sizes` are those of the first index's axes, and one for each of the `further` indices. After them
# comes one `BUFFER` for each buffer. In the template, its address is an offset. A loop works on a
# private copy, in which `original` is this one's address.
SLAB = words(
    "Slab",
    "outer middle inner pieces width task lost mode wrap_negative owners position_shift "
    "update_shift fill fill_high next_sample next_sample_from original further sizes",
)
BUFFER = words("SlabBuffer", "address outer middle inner piece position")
MODE = words("Mode", "drop clip wrap")

# Addresses that are known only once the code is loaded. `loops` has one entry for each nest.
LINKS = words("Links", "work run_task allocate release advise out_of_memory loops")
