"""The shared library of a bundle, and the archive of its objects that `export` links again."""

import io
import zipfile
from collections.abc import Sequence

from tvm_prep.native.toolchain import Toolchain, runtime_object


class Linker:
    """Remembers its last library, since the one that was verified is often the one to ship."""

    def __init__(self, toolchain: Toolchain) -> None:
        self.toolchain = toolchain
        self._last: tuple[Sequence[bytes], bytes] = (), b""

    def with_runtime(self, objects: Sequence[bytes]) -> list[bytes]:
        return [runtime_object(self.toolchain), *objects]

    def library(self, objects: Sequence[bytes]) -> bytes:
        objects = self.with_runtime(objects)
        if objects != self._last[0]:
            self._last = objects, self.toolchain.shared_library(objects, "tvm_prep_*")
        return self._last[1]


def archived(objects: Sequence[bytes]) -> bytes:
    """A zip file with no dates, so that equal code gives equal bytes. The runtime comes first."""
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for number, code in enumerate(objects):
            archive.writestr(zipfile.ZipInfo(f"{number}.o"), code, zipfile.ZIP_DEFLATED, 1)
    return content.getvalue()


def unarchived(content: bytes) -> list[bytes]:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return [archive.read(name) for name in archive.namelist()]
