"""Each primitive's passes and back ends, in order. Importing this package registers them."""

from jaxscatter._lowering.rules import calls, edges, gathers, guards, scatters, sweeps

__all__ = ["calls", "edges", "gathers", "guards", "scatters", "sweeps"]
