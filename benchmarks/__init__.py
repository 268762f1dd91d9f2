"""Benchmarks beside JAX, PyTorch, NumPy and onnxruntime. Run `python -m benchmarks.run --help`."""
