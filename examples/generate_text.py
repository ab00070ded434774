"""Continue a text with a decoder that Optimum or ONNX Runtime GenAI exported. Needs tokenizers 1.

python examples/generate_text.py model.onnx tokenizer.json PROMPT [TOKENS]
"""

import sys

import numpy as np
from tokenizers import Tokenizer

import tvm_prep

model_path, tokenizer_path, prompt, count = [*sys.argv[1:], "40"][:4]
HEAD_SIZE = 64  # for a model that leaves it open

tokenizer = Tokenizer.from_file(tokenizer_path).compile()
session = tvm_prep.InferenceSession(model_path)
inputs = {value.name: value.shape for value in session.get_inputs()}
presents = [value.name for value in session.get_outputs()][1:]
pasts = [name.replace("present", "past_key_values") for name in presents]

_, heads, _, size = inputs[pasts[0]]
cache = [np.zeros((1, heads, 0, size if isinstance(size, int) else HEAD_SIZE), np.float32)] * len(
    pasts
)
tokens = list(tokenizer.encode(prompt).ids)
for _ in range(int(count)):
    seen = cache[0].shape[2]
    feeds = {
        "input_ids": np.array([tokens[seen:]]),
        "attention_mask": np.ones((1, len(tokens)), np.int64),
        "position_ids": np.arange(seen, len(tokens))[None],
        **dict(zip(pasts, cache, strict=True)),
    }
    logits, *cache = session.run(None, {name: feeds[name] for name in inputs})
    tokens.append(int(logits[0, -1].argmax()))
print(tokenizer.decode(tokens))
