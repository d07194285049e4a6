"""Files that others have shared on the Hugging Face Hub, named as hf://owner/repo/path."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ..errors import InputError, first_line
from .files import PathLike


def is_on_hub(path: PathLike) -> bool:
    return os.fspath(path).replace(os.sep, "/").startswith("hf:/")


def fetched(path: PathLike, in_folder: Sequence[str] = (), beside: Sequence[str] = ()) -> Path:
    """The file or folder on this machine, downloaded first if it is on the Hub.

    A folder brings those of the files ``in_folder`` that it has, and a file those ``beside`` it.
    """
    if not is_on_hub(path):
        return Path(path).expanduser()
    import huggingface_hub

    address = re.sub(
        "^hf:/+", "hf://", os.fspath(path).replace(os.sep, "/")
    )  # a Path drops a slash
    try:
        uri = huggingface_hub.parse_hf_uri(address.rstrip("/"))
    except ValueError as error:
        raise InputError(
            f"Cannot read {address} ({first_line(error)}). Write hf://owner/repo/file, or "
            "repo@revision."
        ) from None

    def download(name: str) -> Path | None:
        with suppress(huggingface_hub.errors.EntryNotFoundError):
            where = {"repo_type": uri.type, "revision": uri.revision}
            return Path(huggingface_hub.hf_hub_download(uri.id, name, **where))  # type: ignore[call-overload]
        return None

    name, cause = uri.path_in_repo, "there is no such file"
    try:
        file = download(name) if name else None
        folder = os.path.dirname(name) if file else name
        others = [*in_folder, *beside] if file is None or file.name in in_folder else beside
        wanted = {other: posixpath.normpath(posixpath.join(folder, other)) for other in others}
        found = {
            other: download(each) for other, each in wanted.items() if not each.startswith("..")
        }
        inside = [each.parent for other, each in found.items() if each and other in in_folder]
        if file or inside:
            return file or inside[0]
    except Exception as error:
        cause = first_line(error)
    raise InputError(
        f"Cannot fetch {name or 'the files'} from {uri.id} on the Hub ({cause}). Check the address "
        "and the network, and run `hf auth login` if it is private."
    )
