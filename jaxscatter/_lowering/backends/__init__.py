"""Back ends. Each turns a call that needs no more passes into StableHLO or kernel calls."""
