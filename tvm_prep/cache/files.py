"""Write a file so that a reader sees the old content or the new, never a part."""

import secrets
from pathlib import Path


def replace_text(path: Path, text: str) -> None:
    draft = path.with_name(f".tvm-prep-{secrets.token_hex(8)}.part")
    try:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
