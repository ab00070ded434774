# An options file of the first format, with every key. Never change it.
shapes:
  x: [batch, 4]
dims: {batch: 2}
samples: [{x: [[1, 2, 3, 4], [4, -3, 2, -1]]}]
values: {gain: 2}
pin: none
on_guard_failure: raise
split: never
target: x86-64-v2
precision: float32
verify: true
rtol: 1e-4
atol: 1e-6
skip: [sort_top_k, simplify]
rules: rules.py:relu_to_max
progress: false
