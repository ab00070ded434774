"""The files that a build reads, and the key that they and its options give it."""

import hashlib
import importlib.util
import mmap
import os
import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tvm_prep.cache.fingerprints import fingerprint
from tvm_prep.errors import ConfigError, InputError, PrepError
from tvm_prep.report.trace import log


@dataclass(frozen=True)
class Source:
    """A file or folder `name` in `folder`, and the files there that belong to it."""

    folder: Path
    name: str
    files: list[str]

    def digests(self) -> dict[str, str]:
        """By path, with the source's own name left out: a renamed copy is the same source."""
        found = {}
        for name in self.files:
            own = name == self.name or name.startswith(f"{self.name}/")
            role = f"/{Path(self.name).suffix}{name.removeprefix(self.name)}" if own else name
            with (self.folder / name).open("rb") as file:
                found[role] = hashlib.file_digest(file, "sha256").hexdigest()
        return found


def external_locations(path: Path) -> list[str]:
    if path.stat().st_size == 0:
        return []
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        # External data is named under this key, so most models need no parsing and no onnx.
        if content.find(b"location") < 0:
            return []
        import onnx
        from google.protobuf.message import DecodeError

        try:
            if path.suffix == ".onnxtxt":
                model = onnx.parser.parse_model(content[:].decode())
            else:
                model = onnx.load_model_from_string(content[:])
        except (DecodeError, UnicodeDecodeError, onnx.parser.ParseError) as error:
            log.debug("A model cannot be searched for external data: %r", error)
            return []  # The worker says what is wrong with it.
    return sorted({os.path.normpath(location) for location in _locations([model])})


def _locations(messages: Iterable[Any]) -> Iterator[str]:
    for message in messages:
        if message.DESCRIPTOR.name != "TensorProto":
            for field, value in message.ListFields():
                if field.message_type:
                    yield from _locations([value] if hasattr(value, "ListFields") else value)
        elif message.data_location == message.EXTERNAL:
            yield from (entry.value for entry in message.external_data if entry.key == "location")


def sample_source(path: Path) -> Source:
    if path.is_dir():
        return _folder(path)
    require_file(path, "sample", InputError)
    return Source(path.parent, path.name, [path.name])


def rule_source(entry: str) -> Source | None:
    """The rule's file, or the whole package that it is in."""
    home = entry.rpartition(":")[0]
    if home.endswith(".py"):
        path = Path(home)
    else:
        # Only the top level, because finding a submodule would run the package's code here.
        top = home.partition(".")[0]
        if top == "tvm_prep":
            return None
        spec = importlib.util.find_spec(top) if top.isidentifier() else None
        if spec and spec.submodule_search_locations:
            return _folder(Path(next(iter(spec.submodule_search_locations))))
        if spec is None or not spec.origin:
            raise ConfigError(
                f"Cannot find the module {home!r}. Install it, or give 'file.py:name'."
            )
        path = Path(spec.origin)
    require_file(path, "rule file", ConfigError)
    return Source(path.parent, path.name, [path.name])


def _folder(path: Path) -> Source:
    path = path.resolve()
    files = [file.relative_to(path.parent) for file in sorted(path.rglob("*")) if file.is_file()]
    return Source(path.parent, path.name, [str(f) for f in files if "__pycache__" not in f.parts])


def require_file(path: Path, noun: str, kind: type[PrepError]) -> None:
    try:
        # Reading a pipe or a device might never end, and no time limit applies yet.
        if stat.S_ISREG(path.stat().st_mode):
            return
        cause = "it is not a regular file"
    except OSError as error:
        cause = str(error.strerror)
    raise kind(f"Cannot read the {noun} {path}: {cause}. Check the path.")


def build_key(contents: Sequence[Mapping[str, str]], given: Mapping[str, Any], target: str) -> str:
    """`contents` has the digests of the model, then of the samples and rules that are files.

    `given` has the options but the target, and `target` is TVM's JSON for that.
    """
    from tvm_prep.options import parse_options  # Slow to import, and a cached session needs none.

    options = dict(parse_options(**given))
    options["samples"] = [s if isinstance(s, Mapping) else None for s in options["samples"]]
    options["rules"] = [rule.rpartition(".py:")[2] for rule in options["rules"]]
    return fingerprint(contents, options, target)
