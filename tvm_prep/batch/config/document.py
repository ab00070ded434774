"""Read a YAML file into values that know their lines, within limits that keep reading quick."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import ScalarNode
from ruamel.yaml.reader import ReaderError

from tvm_prep.errors import ConfigError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 32
MAX_VALUES = 100_000

_CHARACTERS_PER_VALUE = 100
_FALSE_SPACES = {"\t": "tab", "\u00a0": "no-break space"}
_CORE = "tag:yaml.org,2002:"
_NOT_TEXT = {_CORE + name for name in ("null", "bool", "int", "float")}
_TAGS = {None, "!", *_NOT_TEXT, *(_CORE + name for name in ("str", "seq", "map"))}


@dataclass(frozen=True)
class YamlNode:
    """A scalar, a list of nodes or a dict of nodes. In a dict, `line` is that of the key."""

    value: Any
    line: int
    text: str | None = None
    """A scalar as it was written: the name `1.10` is not the number 1.1."""

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {key: node.plain() for key, node in self.value.items()}
        if isinstance(self.value, list):
            return [node.plain() for node in self.value]
        return self.value

    def one_or_many(self) -> list["YamlNode"]:
        return self.value if isinstance(self.value, list) else [self]


class Faults:
    """Collects what is wrong with a file, to report it all at once."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._found: list[tuple[int, str]] = []

    def add(self, line: int, message: str) -> None:
        self._found.append((line, message))

    @contextmanager
    def at(self, line: int) -> Iterator[None]:
        """Record a ConfigError from the block, and carry on after it."""
        try:
            yield
        except ConfigError as error:
            for message in str(error).splitlines():
                self.add(line, message)

    def error(self) -> ConfigError:
        # What an alias repeats is reported once.
        found = sorted(dict.fromkeys(self._found), key=lambda fault: fault[0])
        return ConfigError("\n".join(f"{self.path}, line {line}: {text}" for line, text in found))

    def raise_any(self) -> None:
        if self._found:
            raise self.error()


def read_document(faults: Faults) -> YamlNode | None:
    """The one document in `faults.path`, if any. Raises only where reading cannot go on."""
    text = _read_text(faults.path)
    try:
        documents = _Composer(text, faults).documents()
    except MarkedYAMLError as error:
        _add_syntax_fault(text, error, faults)
        raise faults.error() from None
    except ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        faults.add(line, f"YAML does not allow the character {error.character:#04x}. Delete it.")
        raise faults.error() from None
    except (YAMLError, ValueError, AssertionError) as error:  # The last is for `%YAML 1.3`.
        raise ConfigError(f"{faults.path} is not YAML: {error}.") from None
    if len(documents) > 1:
        raise ConfigError(f"{faults.path} holds {len(documents)} YAML documents. Keep one.")
    return documents[0] if documents else None


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(
            f"{path} is larger than the limit of {MAX_BYTES // 1024} KiB. "
            "Split it, and keep arrays in .npz or .npy files."
        )
    try:
        # YAML and JSON tell their encodings apart in the same way.
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: not Unicode text. Save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n").lstrip("\ufeff")


def _add_syntax_fault(text: str, error: MarkedYAMLError, faults: Faults) -> None:
    line = (error.problem_mark or error.context_mark).line + 1
    false_spaces = [
        (number, name)
        for number, content in enumerate(text.split("\n"), 1)
        for character, name in _FALSE_SPACES.items()
        if number >= line - 1 and character in content.partition("#")[0]
    ]
    # The parser may notice a line late.
    if false_spaces and false_spaces[0][0] <= line:
        for number, name in false_spaces:
            faults.add(number, f"YAML does not allow a {name} here. Use spaces.")
    elif error.context and error.context_mark:
        start = error.context_mark.line + 1
        faults.add(line, f"{error.problem}, {error.context} from line {start}.")
    else:
        faults.add(line, f"{error.problem}.")


class _Composer:
    """Builds nodes from the parser's events, so that a limit applies before the work is done."""

    def __init__(self, text: str, faults: Faults) -> None:
        self._yaml = YAML(typ="safe", pure=True)
        self._events = self._yaml.parse(text)
        self._faults = faults
        self._anchors: dict[str, tuple[YamlNode, int, int]] = {}  # with its values and its height
        self._values = 0
        self._deepest = 0

    def documents(self) -> list[YamlNode]:
        roots = [
            self._node(next(self._events), 0)
            for event in self._events
            if isinstance(event, events.DocumentStartEvent)
        ]
        return [root for root in roots if root.value is not None]

    def _node(self, event: Any, depth: int) -> YamlNode:
        line = event.start_mark.line + 1
        if isinstance(event, events.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._stop(
                    line, f"*{event.anchor} needs a complete value marked &{event.anchor} above it."
                )
            node, values, height = self._anchors[event.anchor]
            self._count(line, values, depth + height)
            return node
        if event.tag not in _TAGS:
            raise self._stop(line, f"The tag {event.tag} has no meaning here. Delete it.")
        values_before, deepest_before, self._deepest = self._values, self._deepest, depth
        self._count(line, 1 + len(getattr(event, "value", "")) // _CHARACTERS_PER_VALUE, depth)
        if isinstance(event, events.ScalarEvent):
            node = YamlNode(self._scalar(event), line, event.value)
        elif isinstance(event, events.SequenceStartEvent):
            node = YamlNode(list(self._children(depth)), line)
        else:
            children = self._children(depth)
            node = YamlNode(self._mapping(list(zip(children, children, strict=True))), line)
        if event.anchor:
            self._anchors[event.anchor] = (
                node,
                self._values - values_before,
                self._deepest - depth,
            )
        self._deepest = max(self._deepest, deepest_before)
        return node

    def _children(self, depth: int) -> Iterator[YamlNode]:
        while not isinstance(event := next(self._events), events.CollectionEndEvent):
            yield self._node(event, depth + 1)

    def _scalar(self, event: Any) -> Any:
        tag = str(event.tag or self._yaml.resolver.resolve(ScalarNode, event.value, event.implicit))
        if tag not in _NOT_TEXT:
            return event.value
        try:
            return self._yaml.constructor.construct_object(ScalarNode(tag, event.value))
        except (ValueError, LookupError):
            return event.value

    def _mapping(self, pairs: list[tuple[YamlNode, YamlNode]]) -> dict[str, YamlNode]:
        own: dict[str, YamlNode] = {}
        merged: dict[str, YamlNode] = {}
        for key, node in pairs:
            if key.text is None:
                self._faults.add(key.line, "A key must be a name, not a list or a mapping.")
            elif key.text == "<<":
                for source in node.one_or_many():
                    if isinstance(source.value, dict):
                        merged = source.value | merged
                    else:
                        self._faults.add(key.line, "`<<` merges mappings only, as in `<<: *base`.")
            elif key.text in own:
                self._faults.add(
                    key.line,
                    f'found duplicate key "{key.text}", first given on line {own[key.text].line}. '
                    "Keep one of the two.",
                )
            else:
                own[key.text] = YamlNode(node.value, key.line, node.text)
        return merged | own

    def _count(self, line: int, values: int, depth: int) -> None:
        self._values += values
        self._deepest = max(self._deepest, depth)
        if depth > MAX_DEPTH:
            raise self._stop(line, f"Nesting passes the limit of {MAX_DEPTH} levels. Flatten it.")
        if self._values > MAX_VALUES:
            raise self._stop(
                line,
                f"With its aliases expanded, the file passes the limit of {MAX_VALUES:,} values. "
                "Use fewer aliases, or split the file.",
            )

    def _stop(self, line: int, message: str) -> ConfigError:
        self._faults.add(line, message)
        return self._faults.error()
