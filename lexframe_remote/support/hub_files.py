"""Files that others have shared on the Hugging Face Hub, named as hf://owner/repo/path."""

from __future__ import annotations

import os
import re
from pathlib import Path

from ..errors import InputError, first_line
from .files import PathLike

# A Path makes one slash of two.
ADDRESS = re.compile(r"hf://?(?:(dataset|space)s/)?([^/@]+/[^/@]+)(?:@([^/]+))?/(.+?)/?")
TUNED_LENS_FILES = ("config.json", "params.pt")


def is_on_hub(path: PathLike) -> bool:
    return os.fspath(path).replace(os.sep, "/").startswith("hf:/")


def fetched(path: PathLike) -> Path:
    """The file on this machine, downloaded first if it is on the Hub."""
    if not is_on_hub(path):
        return Path(path).expanduser()
    import huggingface_hub

    address = ADDRESS.fullmatch(os.fspath(path).replace(os.sep, "/"))
    if address is None:
        raise InputError(f"Cannot read {path}. Write hf://owner/repo/file, or repo@revision.")
    kind, repository, revision, name = address.groups()

    def download(file: str) -> Path:
        return Path(
            huggingface_hub.hf_hub_download(repository, file, repo_type=kind, revision=revision)
        )

    folder, _, last = name.rpartition("/")
    try:
        if last not in TUNED_LENS_FILES:
            try:
                return download(name)
            except huggingface_hub.errors.EntryNotFoundError:
                folder = name
        return next(
            iter({download(f"{folder}/{file}".lstrip("/")).parent for file in TUNED_LENS_FILES})
        )
    except Exception as error:
        raise InputError(
            f"Cannot fetch {name} from {repository} on the Hub ({first_line(error)}). Check the "
            "address and the network, and run `hf auth login` if it is private."
        ) from None
