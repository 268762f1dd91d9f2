"""Each primitive's passes and back ends, in order. Importing this package registers them."""

from jaxscatter._lowering.rules import edges, gathers, guards, scatters, sweeps

__all__ = ["edges", "gathers", "guards", "scatters", "sweeps"]
