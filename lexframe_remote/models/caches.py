"""Whether a model's own key-value cache gives what its plain pass gives. Not every one does."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch

from ..engine.compare import check_ids, is_close
from ..engine.types import Architecture
from ..errors import is_out_of_memory
from .routes import route_of
from .watch import evaluating

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel

# Short enough for the check's few tokens to pass it.
TRIAL_WINDOW = 5


def reliable_cache(model: PreTrainedModel, architecture: Architecture) -> str | None:
    """The name of its argument and output. Without one, every pass runs the whole text."""
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    parameters = inspect.signature(type(base).forward).parameters
    name = next((name for name in ("cache", "past_key_values") if name in parameters), None)
    if name is None or not {"position_ids", "logits_to_keep"} <= parameters.keys():
        return None
    if route_of(architecture).is_known:
        return name
    try:
        with evaluating(model), _short_window(model.config.get_text_config()):
            return name if _continues_rightly(model, architecture, name) else None
    except Exception as error:  # older designs fail in ways of their own
        if is_out_of_memory(error):
            raise
        return None


def _continues_rightly(model: PreTrainedModel, architecture: Architecture, name: str) -> bool:
    """As generation does with one token, and a batch with several after its shared start."""
    listed = check_ids(architecture["vocabulary"], architecture["max_length"])
    ids = torch.tensor([listed], device="cpu" if model.device.type == "meta" else model.device)
    whole, half = model(input_ids=ids, use_cache=False).logits, len(listed) // 2
    is_attention = all(shape["side_by_side"] for shape in architecture["layers"] if shape["mixer"])
    cache = model(input_ids=ids[:, :half], use_cache=True)[name]
    for start, stop in [(half, half + 1), (half + 1, len(listed) if is_attention else half + 2)]:
        if stop - start > 1:
            cache.reorder_cache(torch.zeros(2, dtype=torch.long))
            ids = ids.repeat(2, 1)
        seen = {"attention_mask": torch.ones_like(ids[:, :stop]), name: cache}
        output = model(input_ids=ids[:, start:stop], use_cache=True, **seen)
        if not is_close(output.logits[-1], whole[0, start:stop], model.dtype):
            return False
        cache = output[name]
    return True


@contextmanager
def _short_window(config: PretrainedConfig) -> Iterator[None]:
    """Moshi's cache keeps a sliding window, and its plain pass does not."""
    window = vars(config).get("sliding_window")
    if not window:
        yield
        return
    config.sliding_window = TRIAL_WINDOW
    try:
        yield
    finally:
        config.sliding_window = window
