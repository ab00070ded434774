"""The files that a job reads: they make its cache key, and travel with it to a cluster."""

import hashlib
import importlib.util
import mmap
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tvm_prep.batch.hub import HubFile, is_address
from tvm_prep.batch.job import Job
from tvm_prep.batch.toolchain import fingerprint
from tvm_prep.batch.worker import WorkOrder
from tvm_prep.errors import ConfigError, InputError, InvalidModelError, PrepError
from tvm_prep.options import parse_options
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


class Sources:
    """Finds a job's files, after downloading those that are on the Hub."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._model = _model(job.model)
        self._samples = [
            _sample(Path(sample)) if isinstance(sample, str) else sample
            for sample in job.options.get("samples", ())
        ]
        self._rules = [(rule, _rule(rule)) for rule in job.options.get("rules", ())]
        self.all: list[Source] = [
            self._model,
            *(sample for sample in self._samples if isinstance(sample, Source)),
            *(source for _, source in self._rules if source),
        ]
        self._stamps = self._stamp()

    def key(self) -> str:
        options = dict(parse_options(**self._job.options))
        options["samples"] = [None if isinstance(s, Source) else s for s in self._samples]
        options["rules"] = [rule.rpartition(".py:")[2] for rule, _ in self._rules]
        contents = [source.digests() for source in self.all]
        return fingerprint(contents, options, self._job.resolved_target)

    def request(self, place: Callable[[Source], Path] = lambda source: source.folder) -> WorkOrder:
        """What to ask of a worker that finds each source in the folder `place(source)`."""

        def path(source: Source) -> str:
            return str(place(source) / source.name)

        rules, import_paths = [], []
        for rule, source in self._rules:
            home, _, name = rule.rpartition(":")
            rules.append(f"{path(source)}:{name}" if source and home.endswith(".py") else rule)
            if source and not home.endswith(".py"):
                import_paths.append(str(place(source)))
        options = self._job.options | {
            "samples": [path(s) if isinstance(s, Source) else s for s in self._samples],
            "rules": rules,
            "target": self._job.resolved_target,
        }
        return WorkOrder(path(self._model), options, import_paths)

    def check_unchanged(self) -> None:
        """A bundle must not be stored under the key of other content."""
        for path, stamp in self._stamp().items():
            if stamp != self._stamps[path]:
                raise PrepError(f"{path} changed while the job ran. Run the batch again.")

    def _stamp(self) -> dict[Path, tuple[int, int, int]]:
        found = {s.folder / name: (s.folder / name).stat() for s in self.all for name in s.files}
        return {path: (s.st_ino, s.st_size, s.st_mtime_ns) for path, s in found.items()}


def _model(model: str) -> Source:
    hub = HubFile.parse(model) if is_address(model) else None
    path = hub.download() if hub else Path(model)
    _require_file(path, "model", InvalidModelError)
    locations = _external_locations(path)
    for location in locations:
        if Path(location).is_absolute() or ".." in Path(location).parts:
            raise InvalidModelError(
                f"{model} keeps external data in {location}, outside its own folder. "
                "Save it again with the data beside it."
            )
        if hub:
            hub.beside(location).download()
        _require_file(path.parent / location, "external data", InvalidModelError)
    return Source(path.parent, path.name, [path.name, *locations])


def _external_locations(path: Path) -> list[str]:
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


def _sample(path: Path) -> Source:
    if path.is_dir():
        return _folder(path)
    _require_file(path, "sample", InputError)
    return Source(path.parent, path.name, [path.name])


def _rule(entry: str) -> Source | None:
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
    _require_file(path, "rule file", ConfigError)
    return Source(path.parent, path.name, [path.name])


def _folder(path: Path) -> Source:
    path = path.resolve()
    files = [file.relative_to(path.parent) for file in sorted(path.rglob("*")) if file.is_file()]
    return Source(path.parent, path.name, [str(f) for f in files if "__pycache__" not in f.parts])


def _require_file(path: Path, noun: str, kind: type[PrepError]) -> None:
    try:
        # Reading a pipe or a device might never end, and no time limit applies yet.
        if stat.S_ISREG(path.stat().st_mode):
            return
        cause = "it is not a regular file"
    except OSError as error:
        cause = str(error.strerror)
    raise kind(f"Cannot read the {noun} {path}: {cause}. Check the path in the job file.")
