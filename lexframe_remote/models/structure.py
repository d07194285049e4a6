"""Where a model's layers, mixers and head are: found by their usual names, or as a user says.

A name proves nothing, so the engine checks whatever is found on real activations.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..errors import InputError
from .families import first_of

if TYPE_CHECKING:
    import torch
    from transformers import PretrainedConfig, PreTrainedModel

    from ..engine.types import HeadInput, Neurons

MIXER_NAMES = (
    "self_attn",
    "attn",
    "attention",
    "self_attention",
    "linear_attn",
    "mixer",
    "mamba",
    "conv",
    "temporal_block",
    "mlstm_layer",
    "multi_head_attention",
)
MIXER_CLASS = re.compile(r"Attention|Mixer|Mamba|DeltaNet")
POSITIONWISE_CLASS = re.compile(r"(MLP|MoE|MOE|MoeBlock|FeedForward)$")
OTHER_MODALITY = re.compile(r"vision|visual|audio|image|mtp|cross_?att|encoder_attn")
PROJECTION_NAMES = ("o_proj", "out_proj", "c_proj", "dense", "wo", "Wo", "attention.out_proj")
POST_NORM_NAMES = (
    "post_self_attn_layernorm",
    "post_operator_norm",
    "post_norm1",
    "post_attention_layernorm",
)
NEURON_PROJECTIONS = re.compile(r"(^|\.)(down_proj|c_proj|fc2|fc_out|dense_4h_to_h|w2)$")
MLP_POST_NORM_NAMES = ("post_feedforward_layernorm", "post_mlp_layernorm")
HEAD_INPUT_NAMES: dict[HeadInput, str] = {"query": "q_proj", "key": "k_proj", "value": "v_proj"}
HEAD_COUNT_NAMES = ("num_v_heads", "num_heads", "n_heads", "num_attention_heads", "n_head")
HOW_TO_DESCRIBE = (
    "If it is a causal decoder, describe it with structure=lfr.Structure(..) or --structure."
)


@dataclass(frozen=True, kw_only=True)
class Structure:
    """Paths of a model's modules, for those that are not found by their names.

    Args:
        layers: The list of layers, such as "model.layers".
        mixer: Within a layer, the one module where positions meet. Several names for a hybrid.
        final_norm: What comes between the last layer and the head. Several, in their order.
        head: The unembedding.
        projection: Within the mixer, its output projection.
        heads: How many heads share that projection's input.
        post_norm: Within a layer, a norm of the mixer's output.
    """

    layers: str | None = None
    mixer: str | Sequence[str] | None = None
    final_norm: str | Sequence[str] | None = None
    head: str | None = None
    projection: str | None = None
    heads: int | None = None
    post_norm: str | None = None


class Finder:
    def __init__(self, model: PreTrainedModel, config: PretrainedConfig, given: Structure) -> None:
        self.model, self.config, self.given = model, config, given
        self.layers_path = self._existing(given.layers) or self._find_layers()
        self.layers = list(model.get_submodule(self.layers_path))
        if len(set(map(id, self.layers))) < len(self.layers):
            raise unreadable("its layers are looped: one module serves as several")

    def head(self) -> str:
        head = self.model.get_output_embeddings()
        paths = [path for path, module in self.model.named_modules() if module is head]
        if found := self._existing(self.given.head) or next(iter(paths), None):
            return found
        raise unreadable("it has no head. Load it with AutoModelForCausalLM", HOW_TO_DESCRIBE)

    def before_head(self) -> list[str]:
        """The final norm, and a projection or a transform where one follows it."""
        if self.given.final_norm is not None:
            return [str(self._existing(path)) for path in _names(self.given.final_norm)]
        prefix = self.layers_path.rpartition(".")[0]
        siblings = dict(self.model.get_submodule(prefix).named_children())
        norms = [name for name, module in siblings.items() if "Norm" in type(module).__name__]
        is_early = re.compile(r"embed|emb$|per_layer|input|_pre")
        last = [name for name in norms if name == "embedding_norm" or not is_early.search(name)]
        names = last[-1:] + [name for name in ("project_out",) if name in siblings]
        paths = [f"{prefix}.{name}".lstrip(".") for name in names]
        is_transform = _child(self.model, "lm_head") is not None and not self.head().startswith(
            "lm_head"
        )
        return [*paths, "lm_head"] if is_transform else paths

    def mixer(self, number: int) -> str | None:
        """None for a layer that is an MLP alone."""
        layer = self.layers[number - 1]
        if self.given.mixer is None:
            found = _mixers_in(layer)
        else:
            found = [name for name in _names(self.given.mixer) if _child(layer, name) is not None]
        if len(found) > 1:
            raise unreadable(f"layer {number} has several mixers, {' and '.join(found)}")
        if not found and not any(
            POSITIONWISE_CLASS.search(type(m).__name__) for m in layer.children()
        ):
            raise unreadable(f"no mixer is found in layer {number}", HOW_TO_DESCRIBE)
        if found and getattr(_child(layer, found[0]), "is_kv_shared_layer", False):
            raise unreadable(f"layer {number} has keys shared between layers")
        return found[0] if found else None

    def post_norm(self, number: int) -> str | None:
        """The check drops it again if it does not take the mixer's output."""
        return _first_child(self.layers[number - 1], self.given.post_norm, POST_NORM_NAMES)

    def projection_and_heads(self, mixer: torch.nn.Module) -> tuple[str | None, int]:
        path = _first_child(mixer, self.given.projection, PROJECTION_NAMES)
        if path is None:
            return None, 0
        owner = _child(mixer, path.rpartition(".")[0])
        counts = [self.given.heads, *(getattr(owner, name, None) for name in HEAD_COUNT_NAMES)]
        head_width = getattr(owner, "v_head_dim", None) or getattr(owner, "head_dim", None)
        if isinstance(head_width, int):
            counts.append(getattr(_child(mixer, path), "in_features", 0) // head_width)
        if "Attention" in type(owner).__name__:
            counts.append(first_of(self.config, "num_attention_heads"))
        heads = next((count for count in counts if isinstance(count, int) and count > 0), 0)
        return (path, heads) if heads else (None, 0)

    def neurons(self, number: int) -> Neurons | None:
        """None for a layer with experts, or without one last projection outside its mixer."""
        layer, mixer = self.layers[number - 1], self.mixer(number)
        paths = [path for path, _ in layer.named_modules() if not path.startswith(f"{mixer}.")]
        found = list(filter(NEURON_PROJECTIONS.search, paths))
        if len(found) != 1 or any("expert" in path for path in paths):
            return None
        count = first_of(layer.get_submodule(found[0]), "in_features", "nx")
        norm = _first_child(layer, None, MLP_POST_NORM_NAMES)
        return {"projection": found[0], "count": count, "post_norm": norm} if count else None

    def head_inputs(self, number: int, mixer: str, projection: str | None) -> dict[HeadInput, str]:
        """None where they are fused, or where the queries' projection also makes a gate."""
        layer = self.layers[number - 1]
        paths = {name: f"{mixer}.{path}" for name, path in HEAD_INPUT_NAMES.items()}
        if projection is None or any(_child(layer, path) is None for path in paths.values()):
            return {}
        made = first_of(_child(layer, paths["query"]), "out_features")
        return paths if made == first_of(_child(layer, projection), "in_features") else {}

    def _find_layers(self) -> str:
        found = [
            path
            for path, module in self.model.named_modules()
            if type(module).__name__ in ("ModuleList", "Sequential")
            and not OTHER_MODALITY.search(path)
            and any(
                _mixers_in(layer)
                or any(_child(layer, name) for name in _names(self.given.mixer or ()))
                for layer in module
            )
        ]
        found = [path for path in found if not any(path.startswith(f"{outer}.") for outer in found)]
        if not found:
            raise unreadable("no list of layers with mixers is found", HOW_TO_DESCRIBE)
        if len(found) > 1:
            raise unreadable(
                f"it has several stacks of layers, {' and '.join(found)}", HOW_TO_DESCRIBE
            )
        return found[0]

    def _existing(self, path: str | None) -> str | None:
        if path is not None and _child(self.model, path) is None:
            raise InputError(f"The model has no module {path!r}. Check the structure's paths.")
        return path


def unreadable(reason: str, fix: str = "Choose another model.") -> InputError:
    return InputError(f"LexFrame cannot read this model: {reason}. {fix}")


def _mixers_in(layer: torch.nn.Module) -> list[str]:
    return [
        name
        for name, module in layer.named_children()
        if (name in MIXER_NAMES or MIXER_CLASS.search(type(module).__name__))
        and not POSITIONWISE_CLASS.search(type(module).__name__)
        and not type(module).__name__.endswith("Norm")
        and not OTHER_MODALITY.search(name)
    ]


def _first_child(module: PreTrainedModel, given: str | None, usual: Sequence[str]) -> str | None:
    names = usual if given is None else [given]
    return next((name for name in names if _child(module, name) is not None), None)


def _child(module: PreTrainedModel, path: str) -> Any:
    try:
        return module.get_submodule(path)
    except AttributeError:
        return None


def _names(given: str | Sequence[str]) -> list[str]:
    return given.split(",") if isinstance(given, str) else list(given)
