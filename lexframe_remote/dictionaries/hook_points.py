"""Where in a model a dictionary's vectors belong, from the names that its package gives."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import NamedTuple

from ..context import warn
from ..datasets.decoding import read_text
from ..errors import InputError

# A transcoder writes at its "out" point, so those come first.
HOOK_FIELDS = ("hook_name_out", "hook_point_out", "hf_hook_point_out", "hook_name", "hook_point")
EMBEDDINGS = ("hook_embed", "embed_tokens", "embed_in", "wte")
IN_A_BLOCK = re.compile(r"(?:.*\.)?(?:blocks|layers|h)\.([0-9]{1,4})(?:\.(.+))?")
# By what follows a block's number: how many layers later, and the part.
POINTS = {
    "hook_resid_pre": (0, "state"),
    "": (1, "state"),
    "hook_resid_post": (1, "state"),
    "hook_resid_mid": (1, "attention"),
    "hook_attn_out": (1, "attention"),
    "hook_mlp_out": (1, "mlp"),
    "post_feedforward_layernorm": (1, "mlp"),
}
MODULES = {"mlp": "mlp", "self_attn": "attention", "attn": "attention", "attention": "attention"}
GEMMA_SCOPE_SITES = {
    "res": "hook_resid_post",
    "mlp": "hook_mlp_out",
    "transcoders": "hook_mlp_out",
    "att": "attn.hook_z",
}


GEMMA_SCOPE_2_SITES = {
    "resid_post": "hook_resid_post",
    "mlp_out": "hook_mlp_out",
    "transcoder": "hook_mlp_out",
    "attn_out": "attn.hook_z",
}
LLAMA_SCOPE_SITES = {
    "R": "hook_resid_post",
    "A": "hook_attn_out",
    "M": "hook_mlp_out",
    "TC": "hook_mlp_out",
}
# Of SAELens, sparsify and Gemma Scope 2, then of Llama Scope.
SETTINGS_FILES = ("cfg.json", "config.json", "hyperparams.json", "../hyperparams.json")
MODEL_FIELDS = ("model_name", "model")


class HookPoint(NamedTuple):
    """``is_module`` marks a module's own output, which is a write unless a norm follows it."""

    layer: int | None = None
    part: str | None = None
    is_module: bool = False


def hook_point_of(path: Path) -> HookPoint:
    by_path = (_gemma_scope, _gemma_scope_2, _llama_scope, _sparsify)
    name = _setting(path, HOOK_FIELDS) or next(filter(None, (find(path) for find in by_path)), None)
    if name is None:
        return HookPoint()
    if (point := point_named(name)) is None:
        raise InputError(
            f"{path} belongs to {name!r}, which is neither the residual stream nor a write to it. "
            "Give a dictionary of a block's output, or of its attention's or MLP's."
        )
    return point


def point_named(name: str) -> HookPoint | None:
    """From a module's or a hook's name, such as model.layers.2 or blocks.2.hook_resid_post."""
    if name.rpartition(".")[2] in EMBEDDINGS:
        return HookPoint(0, "state")
    if not (found := IN_A_BLOCK.fullmatch(name.removesuffix(".output"))):
        return None
    block, point = int(found[1]), found[2] or ""
    if point in MODULES:
        return HookPoint(block + 1, MODULES[point], True)
    return HookPoint(block + POINTS[point][0], POINTS[point][1]) if point in POINTS else None


def model_of(path: Path) -> str | None:
    """The model that a dictionary was trained on. sparsify names it one folder up."""
    above = ("../config.json",) if _sparsify(path) else ()
    return _setting(path, MODEL_FIELDS, (*SETTINGS_FILES, *above))


def _setting(
    file: Path, fields: tuple[str, ...], names: tuple[str, ...] = SETTINGS_FILES
) -> str | None:
    """SAELens keeps its settings at the top of cfg.json or, from version 6, in its metadata."""
    for path in filter(Path.is_file, (file.parent / name for name in names)):
        try:
            settings = json.loads(read_text(path, None))
            settings = (settings.get("metadata") or {}) | {k: v for k, v in settings.items() if v}
        except (ValueError, AttributeError, TypeError, RecursionError):
            raise InputError(f"{path} is no JSON object of settings. Download it again.") from None
        if found := [str(settings[field]) for field in fields if settings.get(field)]:
            return found[0]
    return None


def _gemma_scope(path: Path) -> str | None:
    """The repository's name has the site, and a folder the block."""
    blocks = [found[1] for part in path.parts if (found := re.fullmatch(r"layer_([0-9]+)", part))]
    if path.name != "params.npz" or not blocks:
        return "hook_embed" if path.name == "params.npz" and "embedding" in path.parts else None
    sites = re.findall(rf"gemma-scope-[^/]*?-({'|'.join(GEMMA_SCOPE_SITES)})\b", path.as_posix())
    if not sites:
        warn(f"No folder of {path} names its repository, so it is taken as the residual stream's.")
    return f"blocks.{blocks[-1]}.{GEMMA_SCOPE_SITES[sites[-1] if sites else 'res']}"


def _gemma_scope_2(path: Path) -> str | None:
    """As in resid_post/layer_12_width_16k_l0_medium/params.safetensors."""
    block = re.match(r"layer_([0-9]+)_width_", path.parent.name)
    if not block:
        return None
    site = GEMMA_SCOPE_2_SITES.get(path.parent.parent.name.removesuffix("_all"))
    if site is None:
        warn(f"No folder of {path} names its site, so it is taken as the residual stream's.")
    return f"blocks.{block[1]}.{site or 'hook_resid_post'}"


def _llama_scope(path: Path) -> str | None:
    """As in Llama3_1-8B-Base-L15R-8x/checkpoints/final.safetensors."""
    found = re.findall(r"-L([0-9]+)(R|A|M|TC)-[0-9]+x\b", path.as_posix())
    return f"blocks.{found[-1][0]}.{LLAMA_SCOPE_SITES[found[-1][1]]}" if found else None


def _sparsify(path: Path) -> str | None:
    """The folder has the name of the module whose output the dictionary rebuilds."""
    folder = path.parent.parent if re.fullmatch(r"seed[0-9]+", path.parent.name) else path.parent
    is_module = IN_A_BLOCK.fullmatch(folder.name) or folder.name.endswith(EMBEDDINGS)
    return folder.name if is_module and path.name == "sae.safetensors" else None
