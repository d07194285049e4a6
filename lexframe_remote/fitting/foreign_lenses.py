"""The files of the jacobian-lens and tuned-lens packages. No code in a pickle is run."""

from __future__ import annotations

import json
import os
import re
import warnings
from pathlib import Path
from typing import Any

import torch

from ..errors import InputError
from ..support.records import JsonObject

ZIP_START, PICKLE_START = b"PK\x03\x04", b"\x80\x02\x8a"


def is_foreign(path: Path) -> bool:
    if os.path.isdir(path) or (path.name == "config.json" and os.path.isfile(path)):
        return True
    try:
        with path.open("rb") as file:
            return file.read(4).startswith((ZIP_START, PICKLE_START))
    except OSError:
        return False


def read_foreign(path: Path) -> JsonObject:
    """The fields of a ``Lens``."""
    folder = path if path.is_dir() else path.parent
    is_tuned = path.is_dir() or path.name in ("params.pt", "config.json")
    try:
        fields = _tuned(folder) if is_tuned else _jacobian(_tensors(path))
        width = len(next(iter(fields["maps"].values()))["bias"])
        for each in fields["maps"].values():
            if each["matrix"].shape != (width, width) or each["bias"].shape != (width,):
                raise ValueError(f"it holds a map of shape {tuple(each['matrix'].shape)}")
            if not all(tensor.isfinite().all() for tensor in each.values()):
                raise ValueError("it holds NaN or infinity")
    except InputError:
        raise
    except (
        AttributeError,
        LookupError,
        OSError,
        RuntimeError,
        StopIteration,
        TypeError,
        ValueError,
    ) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error) or "it is empty"
        raise InputError(
            f"{path} is no usable lens: {cause}. Give a jacobian-lens file, or a tuned-lens folder "
            "with config.json and params.pt."
        ) from None
    maps = {
        layer: {name: tensor.detach().contiguous().numpy() for name, tensor in value.items()}
        for layer, value in fields["maps"].items()
    }
    return fields | {"model": None, "maps": maps}


def _tensors(path: Path) -> Any:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.load(path, map_location="cpu", weights_only=True)
    except FileNotFoundError:
        raise
    except Exception:
        raise InputError(
            f"{path} is damaged, or holds more than tensors, and code from a pickle is never run. "
            "Save the lens again with its own package."
        ) from None


def _jacobian(stored: dict[str, Any]) -> JsonObject:
    """Its index i is the output of block i, which is our layer i + 1."""
    if min(map(int, stored["J"]), default=0) < 0:
        raise ValueError("it holds a negative layer")
    maps = {
        int(index) + 1: {
            "matrix": matrix if matrix.dtype == torch.float16 else matrix.float(),
            "bias": torch.zeros(stored["d_model"]),
        }
        for index, matrix in stored["J"].items()
    }
    return {"kind": "jacobian", "settings": {"sequences": int(stored["n_prompts"])}, "maps": maps}


def _tuned(folder: Path) -> JsonObject:
    """Its index 0 is the embedding, as ours is. It stores what is added to the state."""
    config = _tuned_config(folder)
    stored, width = _tensors(folder / "params.pt"), config["d_model"]
    maps = {}
    for name, weight in stored.items():
        if found := re.fullmatch(r"((?:layer_translators\.)?(\d+))\.weight", name):
            if weight.shape != (width, width):
                raise ValueError(f"a map has shape {tuple(weight.shape)}, and d_model is {width}")
            bias = stored.get(f"{found[1]}.bias", torch.zeros(width))
            maps[int(found[2])] = {
                "matrix": weight.float() + torch.eye(width),
                "bias": bias.float(),
            }
    settings = {"depth": config["num_hidden_layers"], "for": config.get("base_model_name_or_path")}
    return {"kind": "tuned", "settings": settings, "maps": maps}


def _tuned_config(folder: Path) -> JsonObject:
    try:
        config = dict(json.loads((folder / "config.json").read_text(encoding="utf-8-sig")))
    except ValueError as error:
        raise ValueError(f"its config.json is not valid JSON ({error})") from None
    if config.get("lens_type", "linear_tuned_lens") != "linear_tuned_lens":
        raise ValueError(f"its type is {config['lens_type']}")
    for name in ("d_model", "num_hidden_layers"):
        if type(config[name]) is not int:
            raise ValueError(f"{name} in its config.json is {config[name]!r}, not an integer")
    return config
