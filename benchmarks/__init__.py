import os

# A figure must not come from code that worked around a fault.
os.environ.setdefault("TVM_PREP_STRICT", "1")
