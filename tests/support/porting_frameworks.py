"""Runs the porting guide's cells in the real frameworks.

As a script it pickles the results for one section, since several frameworks bring an LLVM or a
protobuf of their own and cannot share a process.
"""

import importlib
import pathlib
import pickle
import sys

import jax
import jax.numpy as jnp
import numpy as np

from tests.support.porting_guide import evaluate, read_rows

MODULES = {
    "PyTorch": "torch",
    "torch_scatter": "torch_scatter",
    "JAX": "jax",
    "jraph": "jraph",
    "NumPy": "numpy",
    "TensorFlow": "tensorflow",
    "TVM": "tvm",
    "PaddlePaddle": "paddle",
}


class Adapted:
    """A module whose functions are called through `call(function, arguments, keywords)`."""

    def __init__(self, target, call):
        self._target, self._call = target, call

    def __getattr__(self, name):
        return Adapted(getattr(self._target, name), self._call)

    def __call__(self, *arguments, **keywords):
        return self._call(self._target, arguments, keywords)


def _is_array(x):
    return isinstance(x, list | np.ndarray)


def _as_array(x):
    array = np.asarray(x)
    return array.astype(np.float32) if array.dtype == float else array


def _with_tensors(tensor):
    def call(function, arguments, keywords):
        arguments, keywords = jax.tree.map(
            lambda x: tensor(_as_array(x)) if _is_array(x) else x,
            (arguments, keywords),
            is_leaf=_is_array,
        )
        return function(*arguments, **keywords)

    return call


def _torch_libraries(module):
    import torch

    def grad(function, x):
        x = torch.tensor(x, requires_grad=True)
        return torch.autograd.grad(function(x).sum(), x)[0]

    return {module.__name__: Adapted(module, _with_tensors(torch.tensor)), "grad": grad}


def _tvm_libraries(tvm):
    from tvm import relax, topi

    def through(emit):
        def call(function, arguments, keywords):
            arrays = [_as_array(x) for x in arguments if _is_array(x)]
            builder = relax.BlockBuilder()
            constants = [relax.const(x, x.dtype.name) for x in arrays]
            with builder.function("main", []):
                rest = arguments[len(arrays) :]
                builder.emit_func_output(emit(builder, function, *constants, *rest, **keywords))
            machine = relax.VirtualMachine(tvm.compile(builder.get(), "llvm"), tvm.cpu())
            return machine["main"]().numpy()

        return call

    return {
        "topi": Adapted(topi, through(relax.BlockBuilder.emit_te)),
        "relax": Adapted(relax, through(lambda to, op, *xs, **ks: to.emit(op(*xs, **ks)))),
    }


def results(section):
    """The outcome of each of the section's calls, other than those for Relay."""
    module = importlib.import_module(MODULES[section])
    libraries = {
        "PyTorch": _torch_libraries,
        "torch_scatter": _torch_libraries,
        "TensorFlow": lambda tf: {"tf": tf},
        "TVM": _tvm_libraries,
        "PaddlePaddle": lambda paddle: {"paddle": Adapted(paddle, _with_tensors(paddle.to_tensor))},
    }.get(section, lambda module: {module.__name__: module})(module)
    convert = jnp.asarray if section in ("JAX", "jraph") else np.asarray
    cells = [row.theirs for row in read_rows() if row.section == section]
    return {
        cell.call: evaluate(cell.call, libraries, convert)
        for cell in cells
        if cell.library != "relay"
    }


if __name__ == "__main__":
    pathlib.Path(sys.argv[2]).write_bytes(pickle.dumps(results(sys.argv[1])))
