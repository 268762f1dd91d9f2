"""The public functions: they check the caller's input and put it in the canonical form."""
