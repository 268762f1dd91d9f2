"""The programs in PyTorch, by the same names. They take the same arguments, as tensors.

For example:
    _, arguments = PROGRAMS["gine"].concrete(training=True)
    step = VERSIONS["gine"].call("index_add", PROGRAMS["gine"].sizes, training=True)
    loss, new_params = step(*tensors(arguments))
"""

from benchmarks.models.torch_versions import graphs, language, libraries, molecules, simulation
from benchmarks.models.torch_versions.version import Version, tensors

__all__ = ["VERSIONS", "Version", "tensors"]

VERSIONS = {
    name: version
    for field in (graphs, molecules, simulation, language, libraries)
    for name, version in field.VERSIONS.items()
}
