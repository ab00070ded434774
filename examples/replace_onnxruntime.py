"""Use `tvm_prep.InferenceSession` where ONNX Runtime's was.

python examples/replace_onnxruntime.py MODEL.onnx INPUTS.npz
"""

import sys

import numpy as np

import tvm_prep

model_path, inputs_path = sys.argv[1:]

# The first start compiles the model for every input size. Later ones find it in the cache.
session = tvm_prep.InferenceSession(model_path, providers=["CPUExecutionProvider"])
outputs = session.run(None, dict(np.load(inputs_path)))

for value, array in zip(session.get_outputs(), outputs, strict=True):
    print(f"{value.name} {value.shape}: largest value {array.max():.6g}")
