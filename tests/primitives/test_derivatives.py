"""Derivatives against dense autodiff and finite differences."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from jax.test_util import check_grads

import jaxscatter as js
from tests.support import (
    IMPLEMENTATIONS,
    REDUCTIONS,
    assert_close,
    assert_trees_close,
    on_both,
    reference,
)
from tests.support.problems import FORMS
from tests.support.transforms import all_derivatives

pytestmark = [pytest.mark.sample(1), pytest.mark.unoptimised]

SHAPE = (2, 3, 2)
CALLS = {  # each has duplicates, an untouched position, a negative index and one out of range
    "elements": (np.array([[[0, 2], [0, -1], [7, 2], [0, 1]]]), {"axis": 1}),
    "slices": (np.array([[2, 0], [-1, 5], [2, 2]]), {"axis": 1}),
    "nd": (np.array([[0, 1], [1, -1], [0, 1], [0, 3], [1, 2], [0, 1]]), {}),
}
inf, nan = np.inf, np.nan


def incidence(form, mode):
    """The values' shape, and which value lands on which position."""
    indices, axes = CALLS[form]
    shape, places = reference.addresses(form, SHAPE, indices, **axes)
    targets = [reference.position(place, SHAPE, mode, True) for place in places]
    return shape, np.array([[target == at for target in targets] for at in np.ndindex(SHAPE)])


def dense_scatter(lands, reduction, include_self, data, updates):
    takes_part = np.column_stack([include_self | ~lands.any(1), lands])
    items = jnp.column_stack([data.ravel(), jnp.broadcast_to(updates.ravel(), lands.shape)])
    if reduction == "update":
        takes_part &= np.cumsum(takes_part[:, ::-1], 1)[:, ::-1] == 1
    if reduction == "sub":
        items = items.at[:, 1:].multiply(-1)
    identity = {"mul": 1, "min": inf, "max": -inf}.get(reduction, 0)
    reduce = {"mul": jnp.prod, "min": jnp.min, "max": jnp.max}.get(reduction, jnp.sum)
    result = reduce(jnp.where(takes_part, items, identity), 1).reshape(SHAPE)
    counts = takes_part.sum(1).reshape(SHAPE).astype(np.float32)
    return result / counts if reduction == "mean" else result


def scatter_in(form, **options):
    indices, axes = CALLS[form]
    function = getattr(js, f"scatter_{form}")
    return lambda data, updates: function(data, indices, updates, **axes, **options)


def gather_in(form, **options):
    indices, axes = CALLS[form]
    return lambda data: getattr(js, f"gather_{form}")(data, indices, **axes, **options)


def draw(*shapes, seed=0):
    """Few distinct values, so that there are ties and zeros."""
    random = np.random.default_rng(seed)
    return [jnp.array(random.choice([-1.5, 0, 0.5, 2, 2], shape), np.float32) for shape in shapes]


class DenseTest(parameterized.TestCase):
    @parameterized.product(form=FORMS, reduction=REDUCTIONS)
    def test_scatter(self, form, reduction):
        # The slices and tuples also cover `include_self=False` and a clipped index.
        include_self = form != "slices" or reduction == "sub"
        mode = "clip" if form == "nd" else "drop"
        shape, lands = incidence(form, mode)
        arguments = draw(SHAPE, shape)
        expected = all_derivatives(
            partial(dense_scatter, lands, reduction, include_self), *arguments
        )
        for implementation in IMPLEMENTATIONS:
            options = {"include_self": include_self, "mode": mode, "implementation": implementation}
            ours = scatter_in(form, reduction=reduction, **options)
            assert_trees_close(all_derivatives(ours, *arguments), expected, 1e-4)

    @on_both(form=FORMS)
    def test_gather(self, implementation, form):
        shape, lands = incidence(form, "drop")
        ours = gather_in(form, mode="drop", fill_value=0, implementation=implementation)

        def dense(data):
            return (data.ravel() @ lands.astype(np.float32)).reshape(shape)

        assert_trees_close(*(all_derivatives(f, *draw(SHAPE)) for f in (ours, dense)), 1e-4)

    @on_both(reduction=("mul", "mean", "max"))
    def test_finite_differences(self, implementation, reduction):
        function = scatter_in("nd", reduction=reduction, mode="wrap", implementation=implementation)
        random, shapes = np.random.default_rng(0), (SHAPE, incidence("nd", "wrap")[0])
        arguments = [random.normal(size=shape) for shape in shapes]
        if reduction != "max":
            arguments = [x + 1j * random.normal(size=x.shape) for x in arguments]
        with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"):
            check_grads(jax.jit(function), arguments, order=2)

    @on_both()
    def test_third_derivative_of_a_product(self, implementation):
        def product(x):
            factors = x + jnp.array([0.0, 1, 2])
            return js.segment_prod(factors, [0, 0, 0], implementation=implementation)[0]

        assert_close(jax.jit(jax.grad(jax.grad(jax.grad(product))))(0.0), 6)


class TransposeTest(parameterized.TestCase):
    @on_both(form=FORMS, mode=("drop", "wrap"))
    def test_gather_and_add_are_adjoint(self, implementation, form, mode):
        data, updates = draw(SHAPE, incidence(form, mode)[0])
        options = {"mode": mode, "implementation": implementation}
        read = gather_in(form, fill_value=0, **options)
        add = partial(scatter_in(form, reduction="add", **options), jnp.zeros(SHAPE))
        assert_close(jnp.vdot(read(data), updates), jnp.vdot(data, add(updates)))
        assert_close(*jax.linear_transpose(read, data)(updates), add(updates))
        assert_close(*jax.linear_transpose(add, updates)(data), read(data))

    @on_both(reduction=("update", "add", "sub", "mean"), form=("elements", "slices"))
    def test_linear_transpose(self, implementation, reduction, form):
        include_self = form == "elements" or reduction == "sub"
        shape, lands = incidence(form, "drop")
        *arguments, cotangent = draw(SHAPE, shape, SHAPE)
        options = {"include_self": include_self, "mode": "drop", "implementation": implementation}
        ours = scatter_in(form, reduction=reduction, **options)
        dense = partial(dense_scatter, lands, reduction, include_self)
        expected = jax.jit(lambda: jax.vjp(dense, *arguments)[1](cotangent))()
        assert_trees_close(jax.jit(jax.linear_transpose(ours, *arguments))(cotangent), expected)

    @on_both()
    def test_integers(self, implementation):
        x, options = jnp.array([1, 2, 3]), {"implementation": implementation}
        read = jax.linear_transpose(lambda x: js.gather(x, [0, 0, 1], **options), x)
        write = jax.linear_transpose(
            lambda d, u: js.scatter_elements(d, [0, 0, 1], u, **options), x, x
        )
        assert_close(read(x), [[3, 3, 0]])
        assert_close(write(x), [[0, 0, 3], [0, 1, 2]])

    def test_nonlinear_reductions_refuse(self):
        function = scatter_in("nd", reduction="max", mode="drop")
        data, updates = draw(SHAPE, incidence("nd", "drop")[0])
        with self.assertRaisesRegex(TypeError, "not linear"):
            jax.linear_transpose(function, data, updates)(data)


class EdgeTest(parameterized.TestCase):
    @on_both(dtype=(np.complex64, jnp.bfloat16, jnp.float8_e5m2, np.int32))
    def test_only_the_last_element_gets_gradient(self, implementation, dtype):
        cotangent, indices = np.array([[3, 5], [7, 2]]).astype(dtype), [[1, 1], [0, 2]]
        options = {"axis": 1, "mode": "drop", "implementation": implementation}
        write = partial(js.scatter_elements, np.zeros_like(cotangent), indices, **options)
        assert_close(jax.linear_transpose(write, cotangent)(cotangent)[0], [[0, 5], [7, 0]])

    @on_both()
    def test_products_that_overflow_or_underflow(self, implementation):
        cases = [
            ([0, 5, 1e30, 1e30], [inf, 0, 0, 0]),
            ([1e-30, 1e-30, 1e30, 1e30], [1e30, 1e30, 1e-30, 1e-30]),
            ([1e30, 1e-30, 1e30, 1e-30], [1e-30, 1e30, 1e-30, 1e30]),
            ([1e-25, 1e-25, 1e20, 1], [1e-5, 1e-5, 0, 1e-30]),
            ([0, 0, 3e38, 3e38], [0, 0, 0, 0]),
        ]
        factors, expected = (np.array(x, np.float32) for x in zip(*cases, strict=True))

        def total(x):
            return js.segment_prod(x, np.indices(x.shape)[0], implementation=implementation).sum()

        for derivative in (jax.grad, jax.jacfwd):
            np.testing.assert_allclose(jax.jit(derivative(total))(factors), expected, 1e-5)

    @on_both()
    def test_slopes_too_small_for_the_dtype(self, implementation):
        def product(x):
            return js.segment_prod(x, [0, 0, 0], implementation=implementation)[0]

        tangent = jax.jvp(product, (jnp.array([1e-30, 1e-30, 1]),), (jnp.array([0, 0, 1e30]),))[1]
        np.testing.assert_allclose(tangent, 1e-30, 1e-5)
        hessian = jax.jit(jax.hessian(product))(jnp.array([1e-20, 1e-20, 1]))
        np.testing.assert_allclose(hessian[2], [1e-20, 1e-20, 0], 1e-5)

    @on_both(reduction=REDUCTIONS)
    def test_dropped_updates_have_no_effect(self, implementation, reduction):
        def function(updates):
            options = {"reduction": reduction, "mode": "drop", "implementation": implementation}
            return js.scatter_elements(
                jnp.ones(2), [0, 9, 0, -9][: len(updates)], updates, **options
            )

        dirty, clean = jnp.array([2, nan, 3, inf]), jnp.array([2.0, 1, 3, 1])
        for derive in (lambda x: jax.jvp(function, (x,), (x,)), jax.jacrev(function)):
            derive = jax.jit(derive)
            assert_trees_close(derive(dirty), derive(clean))
            self.assertTrue(np.isfinite(derive(dirty)).all())

    @on_both(reduction=("max", "update"))
    def test_a_losers_tangent_is_ignored(self, implementation, reduction):
        def function(data, updates):
            options = {"reduction": reduction, "implementation": implementation}
            return js.scatter_elements(data, [0, 0, 0], updates, **options)

        primals = jnp.zeros(1), jnp.array([1.0, 2, 3])
        assert_close(
            jax.jvp(function, primals, (jnp.full(1, inf), jnp.array([nan, inf, 5])))[1], [5]
        )

    @on_both(include_self=(True, False))
    def test_ties_at_the_identity(self, implementation, include_self):
        def total(data, updates):
            options = {"include_self": include_self, "implementation": implementation}
            return js.scatter_elements(data, [0, 0], updates, reduction="max", **options).sum()

        share = 1 / (2 + include_self)
        gradients = jax.grad(total, (0, 1))(jnp.full(2, -inf), jnp.full(2, -inf))
        assert_close(gradients, [[share * include_self, 1], [share, share]])

    @on_both(reduction=("max", "mean"))
    def test_narrow_floats_share_among_many(self, implementation, reduction):
        x = jnp.ones(1024, jnp.bfloat16)
        function = getattr(js, f"segment_{reduction}")
        function = partial(function, segment_ids=[0] * 1024, implementation=implementation)
        assert_close(jax.jvp(function, (x,), (x,))[1], [1], 0)
        assert_close(*jax.vjp(function, x)[1](x[:1]), np.full(1024, 1 / 1024), 0)

    @on_both()
    def test_a_dropped_index_gets_no_gradient(self, implementation):
        x, indices = jnp.ones(3), jnp.array([1, 7, 1])
        options = {"mode": "drop", "implementation": implementation}
        read = jax.grad(lambda x, i: js.gather(x, i, **options).sum())
        add = jax.grad(lambda u, i: js.scatter_add(x, i, u, **options).sum())
        assert_close(jax.jit(read)(x, indices), [0, 2, 0])
        assert_close(jax.jit(add)(x, indices), [1, 0, 1])

    @on_both(reduction=REDUCTIONS, shape=((0, 2), (3, 0), (3, 2)))
    def test_empty(self, implementation, reduction, shape):
        count = 2 if 0 in shape else 0

        def total(data, updates):
            options = {"reduction": reduction, "mode": "drop", "implementation": implementation}
            return js.scatter_slices(data, np.zeros(count, int), updates, **options).sum()

        data, updates = np.ones(shape, np.float32), np.ones((count, shape[1]), np.float32)
        assert_trees_close(jax.jit(jax.grad(total, (0, 1)))(data, updates), (data, 0 * updates))
