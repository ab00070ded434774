import os

# A fault must fail a test, and not be worked around. Tests of the detours pass `strict=False`.
os.environ["TVM_PREP_STRICT"] = "1"
