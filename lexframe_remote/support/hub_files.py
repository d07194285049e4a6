"""Files that others have shared on the Hugging Face Hub, named as hf://owner/repo/path."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from ..errors import InputError, first_line
from .files import PathLike

PROBE_SECONDS = 10
FILE_SUFFIXES = (".safetensors", ".npy", ".npz", ".json", ".pt")


class Unknown(Exception):
    """A file that is not in the cache, and of which the Hub did not say whether it exists."""


class HubFiles:
    """The files of one repository. If the Hub is down, those in the cache serve at once."""

    def __init__(
        self, repository: str, kind: str | None = None, revision: str | None = None
    ) -> None:
        self.repository = repository
        self.where: dict[str, Any] = {"repo_type": kind, "revision": revision}

    def download(self, name: str) -> Path | None:
        """None if there is no such file."""
        import huggingface_hub as hub

        cached_only: dict[str, Any] = {"local_files_only": True} if self._outage else {}
        try:
            return Path(hub.hf_hub_download(self.repository, name, **self.where | cached_only))
        except hub.errors.LocalEntryNotFoundError as error:
            if hub.try_to_load_from_cache(self.repository, name, **self.where) is not None:
                return None  # the cache remembers that it is absent
            raise Unknown(self._outage or first_line(error.__cause__ or error)) from None
        except hub.errors.EntryNotFoundError:
            return None

    @cached_property
    def _outage(self) -> str | None:
        """By one quick request, since each download would try again for half a minute."""
        import httpx
        import huggingface_hub as hub

        url = hub.hf_hub_url(self.repository, ".gitattributes", **self.where)
        try:
            hub.get_hf_file_metadata(url, timeout=PROBE_SECONDS)
        except hub.errors.HfHubHTTPError as error:
            return first_line(error) if error.response.status_code >= 500 else None
        except httpx.TransportError as error:
            return first_line(error)
        except OSError:  # as when it is set to be offline, which a download sees at once too
            return None
        return None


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

    files, name = HubFiles(uri.id, uri.type, uri.revision), uri.path_in_repo
    try:
        if (found := _with_companions(files, name, in_folder, beside)) is not None:
            return found
        cause = "there is no such file"
    except Exception as error:
        cause = first_line(error)
    raise InputError(
        f"Cannot fetch {name or 'the files'} from {uri.id} on the Hub ({cause}). Check the address "
        "and the network, and run `hf auth login` if it is private."
    )


def _with_companions(
    files: HubFiles, name: str, in_folder: Sequence[str], beside: Sequence[str]
) -> Path | None:
    """Each list has alternatives. If none is found, each must be known to be absent."""

    def some_of(others: Sequence[str], folder: str) -> list[Path]:
        paths = (posixpath.normpath(posixpath.join(folder, other)) for other in others)
        found: list[Path] = []
        doubts = []
        for path in (each for each in paths if not each.startswith("..")):
            try:
                found += filter(None, [files.download(path)])
            except Unknown as error:
                doubts.append(Unknown(f"{path}: {error}"))
        if doubts and not found:
            raise doubts[0]
        return found

    # To ask for a folder as a file would mark it as absent in the Hub's cache.
    if not name.endswith(FILE_SUFFIXES) and (inside := some_of(in_folder, name)):
        some_of(beside, name)
        return inside[0].parent
    if name and (file := files.download(name)):
        for others in (in_folder if file.name in (*in_folder, *beside) else (), beside):
            some_of(others, posixpath.dirname(name))
        return file
    return None
