"""Hide sources from a mixer in the model's own pass, through the mask that it is given."""

from __future__ import annotations

import torch

from ..calls import as_table, from_table, state_key
from ..checks.compare import cannot
from ..network import Network
from .edits import still_seen

MASK = "attention_mask"
TAKE_MASKS = ("eager", "sdpa")


def hide(network: Network, layer: int, hidden: torch.Tensor) -> None:
    """``hidden`` is [B * T, H or 1, T], for at least the sequences that are in the pass."""
    module = network.layer(layer, network.shape(layer)["mixer"])
    arguments = as_table(module.inputs)
    y, mask = arguments[state_key(arguments)], arguments.get(MASK)
    # A model that we load ourselves names no implementation, and gets one of these.
    is_plain = network.architecture["attention"] in (*TAKE_MASKS, "")
    takes_masks = is_plain and MASK in arguments and (mask is None or mask.dim() == 4)
    if not (takes_masks and network.shape(layer)["side_by_side"]):
        raise cannot(
            f"layer {layer} has no attention scores to mask. Choose another layer. Under flash "
            'attention, load the model with attn_implementation="sdpa".'
        )
    length = hidden.shape[-1]
    hidden = hidden.unflatten(0, (-1, length))[: len(y)].transpose(1, 2).to(y.device)
    if mask is None:
        mask = torch.ones(1, 1, length, length, dtype=torch.bool, device=y.device).tril()
    module.inputs = from_table(arguments | {MASK: masked(mask.to(y.device), hidden, y.dtype)})


def masked(mask: torch.Tensor, hidden: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A mask of either kind, less what is hidden, as numbers to add to the scores."""
    lowest = torch.finfo(dtype).min
    if mask.dtype == torch.bool:
        mask = torch.where(mask, 0, lowest).to(dtype)
    return torch.where(still_seen(mask > lowest / 2, hidden), mask, lowest)
