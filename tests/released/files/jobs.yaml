# A job file of the first format, with every key. Never change it.
output: built
x-limits: &limits {timeout: 5m, memory: 4GB}
defaults:
  <<: *limits
  model: scaled.onnxtxt
  values: {gain: 2}
jobs:
  - name: variants
    shapes: [{x: 1x4}, {x: [2, 4]}]
    targets:
      - {name: old, target: llvm -mcpu=x86-64-v2}
    split: never
    rules: [rules.py:relu_to_max]
    skip: simplify
  - name: sampled
    target: x86-64-v2
    dims: {batch: 2}
    samples: {x: [[1, 2, 3, 4], [4, -3, 2, -1]]}
    pin: auto
    on_guard_failure: fallback
    precision: float32
    verify: true
    rtol: 1e-4
    atol: 1e-6
