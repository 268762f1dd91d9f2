"""The tables of 64-bit words through which Python instructs the compiled code.

A *plan* splits a call into numbered tasks. Each task runs the plan's *nests* in turn. A nest is a
loop over any number of axes, of which the task takes one block each. The driver steps through the
outer axes, and hands the last four to a compiled loop as a *slab*: three plain axes and a row.
"""

from jaxscatter._cpu.abi import words

SLAB_RANK = 4

# `grain` tasks are claimed at a time. A worker's memory is `slab_bytes` and then `tile_bytes`.
PLAN = words("Plan", "tasks grain slab_bytes tile_bytes result_bytes nest_count nests")

# After the header: the source of each buffer, the axes, and the slab's template.
NEST = words("Nest", "length only_if_lost buffer_count first_buffer rank slab_length sources")
# A source is the number of one of the call's arguments, or one of these.
RESULT, TILE = -1, -2

# A task takes block `task // divisor % blocks`. For each buffer, `moves` holds the bytes from one
# element to the next and from one block to the next.
AXIS = words("Axis", "size block divisor blocks moves")

# After the sizes of the indexed axes comes one `BUFFER` for each buffer.
SLAB = words(
    "Slab",
    "outer middle inner width task mode wrap_negative owners owner_shift fill fill_high sizes",
)
BUFFER = words("SlabBuffer", "address outer middle inner position")
MODE = words("Mode", "drop clip wrap")

# Addresses that are known only once the code is loaded. `loops` has one entry for each nest.
LINKS = words("Links", "work run_task allocate release advise out_of_memory loops")
