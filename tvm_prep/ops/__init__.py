"""What is known about each ONNX operator, and about the sizes that flow between them."""
