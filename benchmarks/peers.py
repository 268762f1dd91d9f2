"""How the peers are called."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import onnx
import onnxruntime

from benchmarks.harness import JAX, OURS, Case, jitted, tensor, torch_with_backward, with_backward


def in_onnx(operator: str, *arrays: np.ndarray, **attributes: Any) -> Callable[[], Any]:
    feeds = {f"x{number}": array for number, array in enumerate(arrays)}
    typed = [
        onnx.helper.make_tensor_value_info(
            name, onnx.helper.np_dtype_to_tensor_dtype(x.dtype), None
        )
        for name, x in feeds.items()
    ]
    node = onnx.helper.make_node(operator, list(feeds), ["y"], **attributes)
    graph = onnx.helper.make_graph([node], "case", typed, [onnx.ValueInfoProto(name="y")])
    opset = [onnx.helper.make_opsetid("", 18)]
    model = onnx.helper.make_model(graph, opset_imports=opset, ir_version=10)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return lambda: session.run(None, feeds)


def contest(
    ours: Callable[..., Any],
    builtin: Callable[..., Any] | None,
    in_torch: dict[str, Callable[..., Any]],
    arguments: tuple[np.ndarray, ...],
    traffic: int,
    cotangent: np.ndarray | None = None,
    varied: int = 1,
) -> Case:
    """A case from functions of the same arguments.

    Args:
      in_torch: PyTorch's spellings. They take only the first `varied` arguments, and close over the
        rest in the form that they prefer.
      cotangent: if given, each also takes the gradient for those arguments.
    """
    in_jax = {OURS: ours} | ({JAX: builtin} if builtin else {})
    tensors = [tensor(x) for x in arguments[:varied]]
    arguments = jax.tree.map(jax.numpy.asarray, arguments)
    if cotangent is None:
        contestants = {name: jitted(f, *arguments) for name, f in in_jax.items()}
        contestants |= {f"torch/{n}": lambda f=f: f(*tensors) for n, f in in_torch.items()}
        return Case(contestants, traffic)
    arguments, tensors = (jax.numpy.asarray(cotangent), *arguments), [tensor(cotangent), *tensors]
    contestants = {n: jitted(with_backward(f, varied), *arguments) for n, f in in_jax.items()}
    contestants |= {f"torch/{n}": torch_with_backward(f, *tensors) for n, f in in_torch.items()}
    return Case(contestants, traffic)
