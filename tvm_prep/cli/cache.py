"""The `cache` command."""

import json
import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from tvm_prep.cli.failures import reported
from tvm_prep.errors import ConfigError


def cache(
    action: Annotated[str, typer.Argument(metavar="[list|clear]", show_default=False)] = "list",
    clear: Annotated[bool, typer.Option("--clear", help="The same as `clear`.")] = False,
    folder: Annotated[
        Path | None,
        typer.Option("--cache", metavar="DIR", help="Another cache, such as a batch's."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the entries as JSON.")] = False,
) -> None:
    """List or clear the cache of InferenceSession. The most recently used entry comes first."""
    with reported():
        from tvm_prep.cache.bundles import Cache, size_limit
        from tvm_prep.cache.folders import default_folder

        if action not in ("list", "clear"):
            raise ConfigError(f"The action is `list` or `clear`, not {action!r}.")
        store, clear = Cache(folder or default_folder()), clear or action == "clear"
        limit, entries = size_limit(), store.clear() if clear else store.entries()
    if as_json:
        record = {"folder": str(store.root), "limit": limit, "entries": list(map(asdict, entries))}
        print(json.dumps(record, indent=2))
        return
    for entry in () if clear else entries:
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used))
        print(f"{entry.key[:12]}  {entry.bytes / 1e6:9.1f} MB  {used}  {entry.model}")
    total = f"{len(entries)} {'entry' if len(entries) == 1 else 'entries'}"
    total += f", {sum(entry.bytes for entry in entries) / 1e6:.1f} MB"
    print(
        f"Removed {total} from {store.root}"
        if clear
        else f"{total} of {limit / 1e6:.0f} MB in {store.root}"
    )
