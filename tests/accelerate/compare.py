"""Decides whether two lists of results differ by more than rounding."""

import jax
import jax.numpy as jnp
import numpy as np

# Shares of a result's largest entry, or of 1 if that is less, since terms are kept near 1.
TOLERANCES = {"bf16": 2**-5, "f16": 2**-8, "f32": 1e-4, "c64": 1e-4, "f64": 1e-10, "c128": 1e-10}


def tolerances(case, count):
    """The narrowest float that a program uses limits all its results, unless they are exact."""
    loosest = max(TOLERANCES.get(dtype, 0) for dtype in case.program.dtypes)
    order = sum(layer in ("grad", "jvp") for layer in case.layers)
    if order:
        return [loosest * (1 + order)] * count
    return [min(loosest, 1e-6) if v.exact else loosest for v in case.program.results]


def numbers(x):
    x = np.asarray(x)
    return x.astype(np.complex128 if np.iscomplexobj(x) else np.float64)


def largest(x):
    return np.abs(x[np.isfinite(x)]).max(initial=0)


def signature(x):
    return x.shape, x.dtype, jax.typeof(x).weak_type


def mismatch(actual, expected, tolerance, slack):
    if signature(actual) != signature(expected):
        return f"type: {signature(actual)} instead of {signature(expected)}"
    if not jnp.issubdtype(expected.dtype, jnp.inexact):
        return None if np.array_equal(actual, expected) else "value: integers or bools differ"
    actual, expected = numbers(actual), numbers(expected)
    finite = np.isfinite(expected)
    if (finite & ~np.isfinite(actual)).any():
        return "more NaN or infinity"
    if (~finite & np.isfinite(actual)).any():
        return "less NaN or infinity"
    # Which part of a complex number is NaN depends on how a product is spelled.
    if np.isrealobj(actual) and not np.array_equal(actual[~finite], expected[~finite], True):
        return "other NaN or infinity"
    error = largest(actual[finite] - expected[finite])
    allowed = tolerance * max(largest(expected), 1) + slack
    return None if error <= allowed else f"value: off by {error:.3g}, with {allowed:.3g} allowed"


def difference(case, actual, expected, slack=0.0):
    """The first difference as text, or None."""
    if jax.tree.structure(actual) != jax.tree.structure(expected):
        return f"structure: {jax.tree.structure(actual)}"
    for k, tolerance in enumerate(tolerances(case, len(expected))):
        if reason := mismatch(actual[k], expected[k], tolerance, slack):
            shown = f"actual:\n{np.asarray(actual[k])}\nexpected:\n{np.asarray(expected[k])}"
            return f"{reason}\nin result {k}\n{shown}"
    return None


def rounding_error(results, wide_results):
    """How far narrow floats moved the reference itself."""
    with np.errstate(invalid="ignore"):
        pairs = zip(results, wide_results, strict=True)
        inexact = [(x, y) for x, y in pairs if jnp.issubdtype(x.dtype, jnp.inexact)]
        return max((largest(numbers(x) - numbers(y)) for x, y in inexact), default=0.0)
