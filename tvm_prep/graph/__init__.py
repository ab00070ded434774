"""Reading, checking, running and writing ONNX models, and the inputs that they take."""
