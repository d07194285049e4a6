"""Attention in which a row brings its own key and value, and reads the prefix from elsewhere.

    out(t) = softmax([q(t) . k_prefix(s) for s < t] + [q(t) . k(t)]) . [v_prefix(s), v(t)]

Shapes: q [S, N, H, D]; k, v [S, N, K, D]; prefix keys and values [S or 1, B, T, K, D].
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from ..budget import MOST_SEQUENCES
from ..passes.masking import still_seen
from ..rows import Rows, spans

if TYPE_CHECKING:
    from ..types import AttentionSettings

    class Scoring(AttentionSettings):
        score_cap: float | None


# With fewer rows a sequence, copying the prefix for a CPU's fused kernel costs more than it saves.
FUSED_FROM_ROWS = 24
# With more rows, the scores that a mask throws away cost a GPU more than wider copies do.
MOST_ROWS_AFTER_A_PREFIX = 256
# Sequences with very different numbers of rows go apart, if that spares this many.
PADDING_WORTH_A_CALL = 32
# Fused kernels want a head width that is a multiple of eight.
EXTRA_WIDTH = 8
# A score can pass float16's range, so it travels as a multiple of this power of two.
SCORE_UNIT = 1024.0


def attend(
    own: tuple[torch.Tensor, ...],
    prefix: tuple[torch.Tensor, ...],
    rows: Rows,
    layer: Scoring,
    most_scores: int,
    hidden: torch.Tensor | None = None,
    only: torch.Tensor | None = None,
) -> torch.Tensor:
    """The heads' outputs side by side, [S, N, H * D], before the output projection.

    Two masks are [N, H or 1, T]: the scores at ``hidden`` sources are minus infinity, and after
    the softmax ``only`` some weights are kept.
    """
    if len(rows.positions) * rows.most > max(2 * rows.count, rows.count + PADDING_WORTH_A_CALL):
        mixed = own[0].new_empty(*own[0].shape[:3], own[2].shape[3]).flatten(2)
        for members, places, some in rows.by_size():
            before = tuple(part[:, :, : some.length][:, members] for part in prefix)
            theirs = tuple(part[:, places] for part in own)
            masks = (m if m is None else m[places, :, : some.length] for m in (hidden, only))
            mixed[:, places] = attend(theirs, before, some, layer, most_scores, *masks)
        return mixed
    q, k, v = (rows.pad(part).unflatten(3, (own[1].shape[2], -1)) for part in own)
    keys, values = (part[:, :, : rows.length].transpose(2, 3) for part in prefix)
    positions = rows.pad(rows.index("position", q)[None])[0]
    is_plain = layer["score_cap"] is None and hidden is None and only is None
    may_fuse = is_plain and not q.requires_grad
    if may_fuse and not q.is_cpu and rows.most <= MOST_ROWS_AFTER_A_PREFIX:
        mixed = _after_prefix(q, k, v, prefix, rows, layer)
    elif may_fuse and rows.most >= FUSED_FROM_ROWS:
        causal = rows.is_whole and (layer["window"] or rows.length) >= rows.length
        mixed = _fused(q, k, v, keys, values, None if causal else positions, layer)
    else:
        scores_per_row = q[:, :, 0, :, :, 0].numel() * rows.length
        hidden, only = (
            m if m is None else rows.pad(m.to(q.device)[None])[0] for m in (hidden, only)
        )
        pieces = []
        for at in spans(rows.most, most_scores // scores_per_row):
            seen = _seen(positions[:, at], rows.length, layer["window"])
            if hidden is not None:
                seen = still_seen(seen, _by_column(hidden[:, at], positions[:, at], q.shape[3]))
            kept = None if only is None else _by_column(only[:, at], positions[:, at], q.shape[3])
            some_rows = (q[:, :, at], k[:, :, at], v[:, :, at])
            pieces.append(_explicit(*some_rows, keys, values, seen, kept, layer))
        mixed = torch.cat(pieces, dim=2)
    return rows.unpad(mixed).flatten(2).to(q.dtype)


def read_through(
    own: tuple[torch.Tensor, ...],
    prefix: tuple[torch.Tensor, ...],
    rows: Rows,
    layer: Scoring,
    most_scores: int,
    hidden: torch.Tensor | None,
    links: torch.Tensor,
) -> torch.Tensor:
    """What each head reads along some ``links``, and then their weight: [S, N, H * (D + 1)].

    It is in float32. A coordinate of one, added to every value, reports the weight.
    """
    own_values, values = (torch.nn.functional.pad(v, (0, 1), value=1) for v in (own[2], prefix[1]))
    own = (own[0].float(), own[1], own_values)
    return attend(own, (prefix[0], values), rows, layer, most_scores, hidden, links)


def weights_over(
    q: torch.Tensor, keys: torch.Tensor, rows: Rows, layer: Scoring, hidden: torch.Tensor | None
) -> torch.Tensor:
    """The weights [N, H, T] of q [1, N, H, D] over keys [B, T, K, D] that hold each row's own."""
    q = rows.pad(q)[0].float().unflatten(2, (keys.shape[2], -1))
    scores = torch.einsum("bnkgd,btkd->bnkgt", q * layer["scale"], keys.float()).flatten(2, 3)
    scores, positions = rows.unpad(scores[None])[0], rows.index("position", q)
    visible = readable(positions, keys.shape[1], layer["window"])
    seen = visible[:, None] if hidden is None else still_seen(visible[:, None], hidden.to(q.device))
    return _capped(scores, layer).masked_fill(~seen, -torch.inf).softmax(-1)


def readable(positions: torch.Tensor, length: int, window: int | None) -> torch.Tensor:
    """[N] -> [N, T]: each row's own position, and the earlier ones that it may read."""
    visible = _visible(positions, length, window)
    visible[torch.arange(len(positions), device=positions.device), positions] = True
    return visible


def _capped(scores: torch.Tensor, layer: Scoring) -> torch.Tensor:
    cap = layer["score_cap"]
    return scores if cap is None else torch.tanh(scores / cap) * cap


def _visible(positions: torch.Tensor, length: int, window: int | None) -> torch.Tensor:
    """[B, rows] -> [B, rows, T]: the earlier positions that each row may read."""
    distance = positions[..., None] - torch.arange(length, device=positions.device)
    return (distance > 0) & (distance < window) if window else distance > 0


def _seen(positions: torch.Tensor, length: int, window: int | None) -> torch.Tensor:
    """[B, 1, rows, 1, T + 1], for any key head and group. The last column is the row's own key."""
    visible = torch.nn.functional.pad(_visible(positions, length, window), (0, 1), value=True)
    return visible[:, None, :, None]


def _by_column(mask: torch.Tensor, positions: torch.Tensor, key_heads: int) -> torch.Tensor:
    """A mask [B, rows, H or 1, T] in the form of the scores, [B, K, rows, group, T + 1]."""
    own = mask.gather(-1, positions[..., None, None].expand(-1, -1, mask.shape[2], 1))
    groups = (key_heads, -1) if mask.shape[2] > 1 else (1, 1)
    return torch.cat([mask, own], dim=-1).unflatten(2, groups).transpose(1, 2)


def _explicit(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    seen: torch.Tensor,
    kept: torch.Tensor | None,
    layer: Scoring,
) -> torch.Tensor:
    q, k, v = (part.float().transpose(2, 3) for part in (q, k, v))  # [S, B, K, rows, group, D]
    q = q * layer["scale"]
    earlier = (q.flatten(3, 4) @ keys.float().mT).unflatten(3, q.shape[3:5])
    scores = _capped(torch.cat([earlier, (q * k).sum(-1, keepdim=True)], dim=-1), layer)
    weights = scores.masked_fill(~seen, -torch.inf).softmax(-1)
    weights = weights if kept is None else weights * kept
    mixed = (weights[..., :-1].flatten(3, 4) @ values.float()).unflatten(3, q.shape[3:5])
    return (mixed + weights[..., -1:] * v).transpose(2, 3)


def _after_prefix(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    prefix: tuple[torch.Tensor, ...],
    rows: Rows,
    layer: Scoring,
) -> torch.Tensor:
    """Attention in one fused kernel, with the rows' own keys after the prefix, behind a mask.

    The heads that share a key become further rows, since CUDA's kernel for masks shares none.
    """
    starts, batch, count, _, group, _ = q.shape
    keys, values = (
        torch.cat([part[:, :, : rows.length].expand(starts, -1, -1, -1, -1), own[..., 0, :]], dim=2)
        .flatten(0, 1)
        .transpose(1, 2)
        for part, own in zip(prefix, (k, v), strict=True)
    )
    queries = q.transpose(2, 3).flatten(3, 4).flatten(0, 1)
    mask = _mask_after_prefix(rows, layer["window"], group, q)
    mask = mask.expand(starts, *mask.shape).flatten(0, 1)
    pieces = [
        torch.nn.functional.scaled_dot_product_attention(
            queries[at], keys[at], values[at], mask[at], scale=layer["scale"]
        )
        for at in spans(len(queries), MOST_SEQUENCES)
    ]
    mixed = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
    return mixed.unflatten(0, (starts, batch)).unflatten(3, (count, group)).transpose(2, 3)


def _mask_after_prefix(rows: Rows, window: int | None, group: int, q: torch.Tensor) -> torch.Tensor:
    """[B, 1, rows * group, T + rows], to add to the scores. All layers of one window share it."""
    key = (window, group, q.device, q.dtype)
    if key not in rows.made:
        positions = rows.pad(rows.index("position", q)[None])[0]
        is_own = torch.eye(rows.most, dtype=torch.bool, device=q.device)
        visible = _visible(positions, rows.length, window)
        seen = torch.cat([visible, is_own.expand(len(positions), -1, -1)], dim=-1)
        mask = q.new_zeros(seen.shape).masked_fill_(~seen, -torch.inf)
        rows.made[key] = (mask.repeat_interleave(group, dim=1)[:, None],)
    return rows.made[key][0]


def _fused(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    positions: torch.Tensor | None,
    layer: Scoring,
) -> torch.Tensor:
    """Attention in one fused kernel, which has no place for a key that differs by row.

    One extra key stands in for all own keys. Each query carries its own score in spare
    coordinates that only that key reads, and the key's value reports the weight that it got.
    With the extra key first, the prefix moves up by one and the mask is the plain causal one.
    """
    starts, batch, count, key_heads, group, width = q.shape
    length = keys.shape[3]
    own_score = (q.float() * k.float()).sum(-1).permute(1, 0, 3, 4, 2) / SCORE_UNIT
    shape = (batch, starts, key_heads, group)
    # Some of CUDA's fused kernels cannot share a key among heads, so there each head gets a copy.
    copies = 1 if q.device.type == "cpu" else group

    wide_q = q.new_zeros((*shape, count, width + EXTRA_WIDTH))
    wide_q[..., :width] = q.permute(1, 0, 3, 4, 2, 5)
    wide_q[..., width] = own_score
    wide_q[..., width + 1] = own_score - wide_q[..., width]  # what half precision rounded off
    wide = []
    for part, spare in ((keys, SCORE_UNIT), (values, 1.0)):
        widened = q.new_zeros((*shape[:3], copies, length, width + EXTRA_WIDTH))
        widened[..., 1:, :width] = part[..., :-1, :].transpose(0, 1)[:, :, :, None]
        widened[..., 0, width : width + 2] = spare
        wide.append(widened.flatten(1, 3))

    mask = None
    if positions is not None:
        visible = _visible(positions, length - 1, layer["window"])
        mask = torch.nn.functional.pad(visible, (1, 0), value=True)[:, None]
    out = torch.nn.functional.scaled_dot_product_attention(
        wide_q.flatten(1, 3),
        wide[0],
        wide[1],
        mask,
        is_causal=mask is None,
        scale=layer["scale"],
        enable_gqa=copies < group,
    )
    out = out.unflatten(1, shape[1:]).permute(1, 0, 4, 2, 3, 5)
    return torch.addcmul(out[..., :width], out[..., width : width + 1], v)
