"""Runs examples that are written as sessions."""

import doctest

import jax
import jax.numpy as jnp

import jaxscatter as js


def run_examples(name, text):
    test = doctest.DocTestParser().get_doctest(
        text, {"jax": jax, "jnp": jnp, "js": js}, name, "", 0
    )
    result = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test)
    assert not result.failed
    return result.attempted
