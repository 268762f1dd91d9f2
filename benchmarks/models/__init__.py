"""Whole programs in plain JAX, each as a forward pass and as a training step.

For example:
    step, arguments = PROGRAMS["gine"].concrete(training=True, inputs="power", edges=4096)
    step, shapes = PROGRAMS["gine"].abstract(training=True, edges=1 << 24, features=128)
"""

from benchmarks.models import graphs, language, libraries, molecules, others, simulation
from benchmarks.models.program import Program, Sizes

__all__ = ["PROGRAMS", "Program", "Sizes"]

PROGRAMS = {
    program.name: program
    for field in (graphs, molecules, simulation, language, libraries, others)
    for program in field.PROGRAMS
}
