"""Hide sources from a mixer in the model's own pass, through the mask that it is given."""

from __future__ import annotations

import torch

from ..calls import as_table, from_table, state_key
from ..compare import cannot
from ..edits.layer import EditedLayer
from ..network import Network
from ..rows import spans

MASK = "attention_mask"
TAKE_MASKS = ("eager", "sdpa")


def hide(network: Network, layer: int, edits: EditedLayer) -> None:
    """The rows of the ``edits`` are [B * T], for at least the sequences that are in the pass."""
    shape = network.shape(layer)
    length = edits.rows.length
    if shape["mixer_chunk"] > 1 or not shape["mixer"]:
        raise cannot(f"layer {layer} has no attention scores to mask. Choose another layer.")
    module = network.layer(layer, shape["mixer"])
    arguments = as_table(module.inputs)
    y = arguments[state_key(arguments)]
    mask = arguments.get(MASK)
    # A model that we load ourselves names no implementation, and gets one of these.
    is_plain = network.architecture["attention"] in (*TAKE_MASKS, "")
    is_given = mask is not None and mask.dim() == 4
    is_attention = shape["side_by_side"] or shape["head_inputs"]
    if not (is_plain and MASK in arguments and (is_given or (mask is None and is_attention))):
        raise cannot(
            f"layer {layer} has no attention scores that a mask can reach. Under flash attention, "
            'load the model with attn_implementation="sdpa" or "eager".'
        )
    heads = edits.mask_heads("scores", shape["heads"])
    # MPT's mask is true where a source is hidden, so it is false for a position itself.
    is_inverted = mask is not None and mask.dtype == torch.bool and not mask[0, 0, 0, 0]
    if mask is None:
        network.budget.require_room(len(y) * heads * length**2 * y.element_size(), "a mask")
        new = y.new_full((len(y), heads, length, length), torch.finfo(y.dtype).min).triu_(1)
    else:
        mask = additive((~mask if is_inverted else mask).to(y.device), y.dtype)
        new = mask.expand(len(y), max(heads, mask.shape[1]), length, length).clone()
    rows = edits.rows_under(edits.of("scores"))
    for at in spans(len(rows), network.budget.scores // (new.shape[1] * length)):
        some = edits.at_rows(rows[at])
        index = torch.tensor(rows[at], device=y.device)
        sequence = index // length
        position = index % length
        own = new[sequence, :, position]
        hidden = some.links("scores", shape["heads"], length)
        assert hidden is not None
        require_a_source(layer, some, own > torch.finfo(y.dtype).min / 2, hidden.to(y.device))
        new[sequence, :, position] = masked(own, hidden.to(y.device), y.dtype)
    module.inputs = from_table(arguments | {MASK: new < 0 if is_inverted else new})


def require_a_source(
    layer: int, edits: EditedLayer, visible: torch.Tensor, hidden: torch.Tensor
) -> None:
    """Both are [N, H or 1, T]. Only here are all masks together, and the layer's window, known."""
    rows = edits.must_read()
    is_blind = ~(visible[rows] & ~hidden[rows]).any(-1).all(-1)
    if is_blind.any():
        position = int(edits.rows.index("position", hidden)[rows][is_blind][0])
        raise cannot(
            f"in layer {layer}, masking leaves position {position} nothing to read within its "
            "window. Leave it a source, or ablate the attention."
        )


def masked(mask: torch.Tensor, hidden: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A mask of either kind, less what is hidden, as numbers to add to the scores."""
    lowest = torch.finfo(dtype).min
    mask = additive(mask, dtype)
    return torch.where(still_seen(mask > lowest / 2, hidden), mask, lowest)


def still_seen(visible: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
    """[..., source]. A reader that a mask would leave with nothing reads as before."""
    seen = visible & ~hidden
    return torch.where(seen.any(-1, keepdim=True), seen, visible)


def additive(mask: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if mask.dtype != torch.bool:
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, torch.finfo(dtype).min)
