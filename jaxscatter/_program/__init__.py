"""Edge programs: gathers, a function of rows, and reductions, as one description."""

from jaxscatter._program.body import Body
from jaxscatter._program.program import Grid, Index, Program, Read, Write

__all__ = ["Body", "Grid", "Index", "Program", "Read", "Write"]
