"""A model's configuration and tokenizer, from a folder or the Hub. No weights are fetched here."""

from __future__ import annotations

import difflib
import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import huggingface_hub
from huggingface_hub import errors as hub_errors

from ..context import warn
from ..errors import InputError, LexFrameError, first_line
from ..support.hub_files import PROBE_SECONDS, HubFiles, Unknown
from ..support.storage import digest
from .aliases import ALIASES

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedTokenizerBase


TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "merges.txt",
    "*token*",
    "vocab*",
    "*.jinja",
    "model.safetensors.index.json",
]
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


class UnknownModel(InputError):
    """The Hub has no such model, or cannot say."""

    def __init__(self, message: str, name: str) -> None:
        super().__init__(message)
        self.name = name


@dataclass(frozen=True)
class Source:
    """``revision`` is the one asked for, and ``commit`` what it stands for (None for a folder)."""

    name: str
    folder: Path
    revision: str | None = None
    commit: str | None = None

    def weight_files(self) -> list[Path]:
        """Empty unless all of them are on this machine."""
        for name in WEIGHT_FILES:
            if (self.folder / name).is_file():
                return [self.folder / name]
            if (index := self.folder / f"{name}.index.json").is_file():
                shards = sorted(set(json.loads(index.read_text())["weight_map"].values()))
                paths = [self.folder / shard for shard in shards]
                return paths if all(path.is_file() for path in paths) else []
        return []

    def files_digest(self) -> str | None:
        if self.commit:
            return self.commit
        stats = [path.stat() for path in self.weight_files()]
        stamps = [(stat.st_size, stat.st_mtime_ns) for stat in stats]
        return digest(stamps) if stamps else None

    def current_name(self) -> str:
        """A former name leads to the same model. Where the Hub cannot say, the name stays."""
        if self.commit is not None:
            with suppress(Exception):
                return huggingface_hub.model_info(self.name, timeout=PROBE_SECONDS).id
        return self.name

    def generation_file(self) -> Path | None:
        """Another program may have cached the configuration and the tokenizer without it."""
        file = self.folder / "generation_config.json"
        if self.commit is not None and not file.is_file():
            try:
                return HubFiles(self.name, revision=self.commit).download(file.name)
            except Unknown as error:
                warn(
                    f"Cannot fetch {file.name} of {self.name} ({error}), so a reply may run past "
                    "its end. Run this once with the Hub in reach."
                )
        return file if file.is_file() else None

    def config(self) -> PretrainedConfig:
        from transformers import AutoConfig

        path = self.folder / "config.json"
        try:
            return AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
        except Exception as error:
            raise InputError(
                f"Cannot read {path}: {first_line(error)}. Give a model that this version of "
                "transformers knows, or load it yourself and pass it in Python."
            ) from None

    def tokenizer(self) -> PreTrainedTokenizerBase:
        from transformers import AutoTokenizer

        fix = "Save one beside the model, or pass tokenizer= in Python."
        if not _has_tokenizer(self.folder):
            raise InputError(f"{self.name} has no tokenizer. {fix}")
        try:
            return AutoTokenizer.from_pretrained(self.folder)
        except Exception as error:
            cause = f"Cannot read the tokenizer of {self.name}: {first_line(error)}"
            raise InputError(f"{cause}. {fix}") from None


def locate(model: str, revision: str | None) -> Source:
    """An alias, a folder or a Hub id. What is in the Hub's cache needs no network."""
    name = (
        model if os.path.exists(Path(model, "config.json")) else ALIASES.get(model.lower(), model)
    )
    folder = Path(name).expanduser()
    if name and os.path.isdir(folder):
        if revision is not None:
            raise InputError(
                f"{model} is a folder, which has no revisions. Leave the revision out."
            )
        return Source(str(folder.resolve()), folder.resolve())
    try:
        cached = huggingface_hub.try_to_load_from_cache(name, "config.json", revision=revision)
        if isinstance(cached, str) and _has_tokenizer(Path(cached).parent):
            folder = Path(cached).parent
        else:
            folder = _download_small_files(name, revision)
    except Exception as error:
        raise explain_hub_error(error, name, revision) from None
    return Source(name, folder, revision, folder.name)


def cached_family(name: str) -> str | None:
    """A model's family, if this machine has its configuration."""
    with suppress(OSError, TypeError, ValueError):
        path = huggingface_hub.try_to_load_from_cache(name, "config.json")
        return json.loads(Path(str(path)).read_text(encoding="utf-8")).get("model_type")
    return None


def explain_hub_error(error: Exception, name: str, revision: str | None) -> LexFrameError:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, hub_errors.GatedRepoError):
        return InputError(
            f"{name} is gated. Accept its terms on its Hub page, then run `hf auth login`."
        )
    if isinstance(error, hub_errors.RevisionNotFoundError):
        return InputError(f"{name} has no revision {revision!r}. Check its branches on the Hub.")
    if status in (401, 403, 404) or isinstance(error, hub_errors.HFValidationError):
        near = difflib.get_close_matches(name, [*ALIASES, *ALIASES.values()], n=1, cutoff=0.75)
        return UnknownModel(
            f"{name!r} is no alias, folder or Hub model open to you. "
            + (f"Did you mean {near[0]}? " if near and near[0] != name else "")
            + "See `lexframe models`, or run `hf auth login` for a private one.",
            name,
        )
    return UnknownModel(
        f"{name} is not on this machine, and the Hub cannot be reached or does not serve it. "
        "Check the name, the network and HF_HUB_OFFLINE, or give a folder.",
        name,
    )


def _download_small_files(name: str, revision: str | None) -> Path:
    # One quick request first: a download retries for half a minute when there is no network.
    url = huggingface_hub.hf_hub_url(name, "config.json", revision=revision)
    huggingface_hub.get_hf_file_metadata(url, timeout=PROBE_SECONDS)
    with huggingface_hub.utils.disable_progress_bars():
        folder = huggingface_hub.snapshot_download(
            name, revision=revision, allow_patterns=SMALL_FILES, ignore_patterns=["*/*"]
        )
    return Path(str(folder))


def _has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in TOKENIZER_FILES)
