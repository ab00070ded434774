"""Models on the Hugging Face Hub."""

import posixpath
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from tvm_prep.errors import ConfigError, InvalidModelError


def is_address(model: str) -> bool:
    return model.startswith("hf://")


@dataclass(frozen=True)
class HubFile:
    repository: str
    revision: str | None
    file: str
    kind: str = "model"

    @classmethod
    def parse(cls, address: str) -> Self:
        from huggingface_hub import parse_hf_uri

        forms = f"Write {address!r} as hf://owner/repo/file or hf://owner/repo@revision/file."
        try:
            found = parse_hf_uri(address)
        except ValueError:
            raise ConfigError(forms) from None
        if (
            found.type == "bucket"
            or address.endswith("/")
            or {"", ".", ".."} & set(found.path_in_repo.split("/"))
        ):
            raise ConfigError(forms)
        return cls(found.id, found.revision, found.path_in_repo, found.type)

    def beside(self, location: str) -> Self:
        """The file that this model's external data calls `location`."""
        return replace(self, file=posixpath.join(posixpath.dirname(self.file), location))

    def download(self) -> Path:
        """The file in the Hub's own cache."""
        from huggingface_hub import hf_hub_download

        kind: dict[str, Any] = {} if self.kind == "model" else {"repo_type": self.kind}
        try:
            return Path(hf_hub_download(self.repository, self.file, revision=self.revision, **kind))
        except Exception as error:  # The Hub's client lets its HTTP library's errors through.
            cause = " ".join(str(error).split()).rstrip(".")
            raise InvalidModelError(
                f"Cannot download {self.file} from {self.repository}: {cause}. Check the address "
                "and the network, and set HF_TOKEN for a private repository."
            ) from None
