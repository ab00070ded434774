"""Sizes, from the ONNX graph to the kernels: numbers, or expressions with known bounds."""
