"""The entry point for export."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from jaxscatter.frontends.onnx._extras import needs


def to_onnx(
    fn: Callable[..., Any],
    inputs: Sequence[Any],
    input_params: Mapping[str, object] | None = None,
    model_name: str = "jax_model",
    opset: int = 23,
    **options: Any,
) -> Any:
    """`jax2onnx.to_onnx`, with the same arguments and result, for a program that calls jaxscatter.

    Every function exports at opset 18 or later.
    """
    with needs("onnx-export", "to_onnx"):
        import jax2onnx

        import jaxscatter.frontends.onnx._plugin  # noqa: F401
        from jaxscatter.frontends.onnx._legalising import legalised

    def program(fn: Callable[..., Any], /, *arrays: jax.Array, **params: object) -> Any:
        # jax2onnx calls this, so it still recognises the layers of Flax and Equinox in `fn`.
        traced = jax.make_jaxpr(lambda *arrays: fn(*arrays, **params))(*arrays)
        return jax.core.eval_jaxpr(legalised(traced.jaxpr, opset), traced.consts, *arrays)

    with_leaves = jax.tree_util.Partial(program, fn)  # among which the option `state` looks
    return jax2onnx.to_onnx(with_leaves, inputs, input_params, model_name, opset, **options)
