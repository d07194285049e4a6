"""The reading of a caller's own vectors."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from ..backends.base import Subject, Task
from ..engine.programs.vectors import read_vectors
from ..errors import InputError, warn
from ..fitting.settings import resolve_settings
from ..fitting.supply import Fitted
from ..models.budget import require_few_tokens
from ..results.vectors import TokenChanges, VectorReading
from ..support.selection import (
    finite_number,
    one_of,
    resolve_index,
)
from ..text.edits import as_vectors
from ..text.resolving import resolve
from ..text.vector_files import Vectors
from .directions import at_state, defined_layer
from .plan import Outcome, Plan
from .reading import top_tokens

# Model-written, and about nothing in particular.
NEUTRAL_PROMPT = "The next part of the text has to do with the"


def plan_vector_reading(
    fitted: Fitted,
    vectors: Any,
    layer: int | None,
    prompt: Any,
    position: Any,
    mode: str,
    scale: float,
    method: str,
    top_k: int,
    words_only: bool,
    **settings: Any,
) -> Plan[VectorReading]:
    names: tuple[str, ...] = ()
    if isinstance(vectors, Vectors):
        vectors, names, layer = (
            vectors.vectors,
            vectors.names,
            _layer_of(vectors, layer, fitted.subject),
        )
    if layer is None:
        raise InputError("Nothing says which layer these vectors are of. Give --layer (layer=).")
    resolved = resolve(
        NEUTRAL_PROMPT if prompt is None else prompt, fitted.subject, positions=position
    )
    arguments, fields = at_state(resolved, method)
    subject, array = fitted.subject, np.atleast_2d(as_vectors(vectors))
    if array.ndim != 2 or array.shape[1] != subject.width or not len(array):
        raise InputError(
            f"The vectors have shape {array.shape}. Give them as [vector, {subject.width}]."
        )
    adds = one_of(mode, ("add", "replace"), "mode") == "add"
    names = names or tuple(map(str, range(len(array))))
    if adds and not array.any(1).all():
        raise InputError(
            f"Vector {names[array.any(1).argmin()]} is zero, and has no direction. Leave it out."
        )
    if arguments["position"] == 0:
        warn("Position 0 is exact in every stream, so the order has no effect there.")
    shared = {
        "layer": defined_layer(fitted, layer, method),
        "scale": finite_number(scale, "scale") if adds else None,
    }
    is_listed, top_k = top_tokens(subject.vocabulary, words_only, top_k)
    require_few_tokens(2 * len(array), top_k, subject.memory_budget)
    arguments |= shared | {"vectors": torch.tensor(array), "top_k": top_k, "is_listed": is_listed}
    context = {"fields": fields | shared | {"mode": mode, "names": names}, "method": method}
    task = Task(read_vectors, arguments, len(arguments["ids"]), len(array))
    chosen = resolve_settings(subject, [method], **settings)
    return Plan("read_vectors", [task], context, [method], [arguments["layer"]], settings=chosen)


def assemble_vector_reading(outcome: Outcome) -> VectorReading:
    result = outcome.results[0]
    changes: dict[str, Any] = {
        name: TokenChanges(
            result[f"{name}_ids"].numpy(),
            outcome.vocabulary.texts(result[f"{name}_ids"].numpy()),
            outcome.numbers(result[f"{name}_change"]),
        )
        for name in ("promoted", "suppressed")
    }
    kl = outcome.numbers(result["kl"])
    return VectorReading(info=outcome.info(), kl=kl, **changes, **outcome.context["fields"])


def _layer_of(found: Vectors, layer: int | None, subject: Subject) -> int | None:
    """The file's own, which a caller may not contradict unawares."""
    if found.layer is None:
        return layer
    own = resolve_index(found.layer, subject.depth + 1, "layer")
    if found.is_module and subject.architecture["layers"][own - 1]["post_norm"]:
        raise InputError(
            f"These vectors are of the {found.part} module's output, and in this model a norm "
            "comes between that and the residual stream. Give one of the block's output."
        )
    if layer is not None and resolve_index(layer, subject.depth + 1, "layer") != own:
        warn(
            f"These vectors belong to layer {own} (block {own - 1}), and are read at layer {layer}."
        )
    return own if layer is None else layer
