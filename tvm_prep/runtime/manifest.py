"""What manifest.json says. `docs/bundle.md` describes the format.

Every released format must stay readable. A change that an older release would misread takes a
new `FORMAT_VERSION`; any other key may be added, with a default.
"""

import json
import zlib
from dataclasses import asdict, dataclass, field, fields
from typing import Any, TypeVar

from tvm_prep.errors import BundleError
from tvm_prep.report.trace import log

FORMAT = "tvm-prep-bundle"
FORMAT_VERSION = 1
MANIFEST = "manifest.json"

Record = TypeVar("Record")


@dataclass(frozen=True)
class Value:
    """An input or output of the model. Like ONNX Runtime's NodeArg, it has name, type and shape."""

    name: str
    type: str
    dtype: str
    shape: list[int | str | None]

    @property
    def is_sequence(self) -> bool:
        return "seq(" in self.type


@dataclass(frozen=True)
class ModelMetadata:
    """The original model's metadata, under ONNX Runtime's names."""

    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


@dataclass(frozen=True)
class StoredTensor:
    file: str
    offset: int
    dtype: str
    shape: list[int]


@dataclass(frozen=True)
class StageEntry:
    """One step of a run. Its code takes the named values, then the numbered tensors."""

    engine: str
    file: str
    inputs: list[str]
    outputs: list[str]
    weights: list[int]
    library: str = ""  # of a host stage
    varies: bool = False  # whether sizes inside a TVM stage differ from call to call
    kernels: dict[str, Any] = field(default_factory=dict)  # name -> its `nodes` and `macs`


@dataclass(frozen=True)
class GuardEntry:
    """The input or stage output `actual` must equal the tensor at index `pinned`."""

    actual: str
    value: str
    node: str
    pinned: int


@dataclass(frozen=True)
class Trial:
    """What verifies a variant on its target. Its `stages` have seeded values for random ones."""

    stages: list[StageEntry]
    cases: list[dict[str, Any]]
    chosen: list[int]  # the outputs in which a near tie may fall either way
    rtol: float | None
    atol: float | None
    quantised: bool = True  # Bundles from before this key were all judged as if they were.


@dataclass(frozen=True)
class Variant:
    """The stages that serve one set of input shapes. `fallback` is the original model."""

    shapes: dict[str, list[int]]
    stages: list[StageEntry]
    guards: list[GuardEntry] = field(default_factory=list)
    fallback: StageEntry | None = None
    trial: Trial | None = None


@dataclass(frozen=True)
class Checksum:
    size: int
    crc32: int


@dataclass(frozen=True)
class Manifest:
    versions: dict[str, str]
    target: dict[str, Any]
    metadata: ModelMetadata
    inputs: list[Value]
    outputs: list[Value]
    fixed: dict[str, int]  # input name -> index into `tensors`
    variants: list[Variant]
    tensors: list[StoredTensor]
    files: dict[str, Checksum]
    report: dict[str, Any]


def encode(manifest: Manifest) -> bytes:
    content = {"format": FORMAT, "format_version": FORMAT_VERSION, **asdict(manifest)}
    return json.dumps({**content, "crc32": _checksum(content)}, indent=1).encode() + b"\n"


def is_manifest(text: bytes) -> bool:
    """Whether this is the manifest of a bundle, of any format version."""
    try:
        return json.loads(text)["format"] == FORMAT
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        log.debug("This is no manifest: %r", error)
        return False


def decode(text: bytes, bundle: str) -> Manifest:
    """Read a manifest. `bundle` names its folder in errors."""
    if not is_manifest(text):
        raise BundleError(
            f"{bundle} is not a bundle, or its {MANIFEST} is damaged. "
            "Give the folder that `tvm-prep compile` wrote, or compile the model again."
        )
    content = json.loads(text)
    version = content.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise BundleError(
            f"{bundle} has bundle format {version}, and this release reads up to format "
            f"{FORMAT_VERSION}. Upgrade tvm_prep, or compile the model again with this release."
        )
    if content.pop("crc32", None) != _checksum(content):
        raise damaged(bundle, f"{MANIFEST} was changed after it was written")
    try:
        return _manifest(content)
    except (LookupError, TypeError, AttributeError) as error:
        raise damaged(bundle, f"{MANIFEST} is incomplete ({error!r})") from None


def damaged(bundle: str, fault: str) -> BundleError:
    return BundleError(f"{bundle} is damaged: {fault}. Copy it again, or compile the model again.")


def _checksum(content: dict[str, Any]) -> int:
    # Taken over the content, not the text, so that new line endings or indentation do no harm.
    return zlib.crc32(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())


def _manifest(content: dict[str, Any]) -> Manifest:
    return Manifest(
        versions=content["versions"],
        target=content["target"],
        metadata=_record(ModelMetadata, content["metadata"]),
        inputs=[_record(Value, value) for value in content["inputs"]],
        outputs=[_record(Value, value) for value in content["outputs"]],
        fixed=content["fixed"],
        variants=list(map(_variant, content["variants"])),
        tensors=[_record(StoredTensor, tensor) for tensor in content["tensors"]],
        files={name: _record(Checksum, entry) for name, entry in content["files"].items()},
        report=content["report"],
    )


def _variant(entry: dict[str, Any]) -> Variant:
    return Variant(
        entry["shapes"],
        [_record(StageEntry, stage) for stage in entry["stages"]],
        [_record(GuardEntry, guard) for guard in entry.get("guards", ())],
        _record(StageEntry, entry["fallback"]) if entry.get("fallback") else None,
        _trial(entry["trial"]) if entry.get("trial") else None,
    )


def _trial(entry: dict[str, Any]) -> Trial:
    return _record(
        Trial, entry | {"stages": [_record(StageEntry, stage) for stage in entry["stages"]]}
    )


def _record(kind: type[Record], entry: dict[str, Any]) -> Record:
    known = {found.name for found in fields(kind)}  # type: ignore[arg-type]
    return kind(**{key: value for key, value in entry.items() if key in known})
