"""The shape of the package. `make lint` holds the order of its layers."""

import ast
from collections import Counter
from pathlib import Path

import tvm_prep

PACKAGE = Path(tvm_prep.__file__).parent


def test_the_top_level_holds_only_public_modules():
    names = {path.stem for path in PACKAGE.glob("*.py")}
    assert names == {"__init__", "__main__", "backend", "errors", "options"}


def test_a_class_name_has_one_meaning():
    names = Counter(
        node.name
        for path in PACKAGE.rglob("*.py")
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
    )
    assert [name for name, count in names.items() if count > 1] == []
