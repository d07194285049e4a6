"""Learn how a model's head scales, and whether its layers split into writes and heads.

What does not hold is noted in the architecture's "lacks", and is then refused by name.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from ..activations import Activations
from ..calls import call
from ..compare import RERUN_TOLERANCE, is_close, relative_error, require
from ..network import Network
from ..rows import whole_rows
from ..writer import at_scale_of

if TYPE_CHECKING:
    from ..protocols import Work
    from ..types import Envoy, Function

# Beside a state this large, what an MLP writes is lost in the rounding.
HUGE, HUGE_IN_FLOAT16 = 2.0**24, 2.0**12
# An MLP without a norm in front overflows float16 there. It then has a norm behind it, and so
# writes much the same at this size and at twice that.
LARGE = 2.0**5


def learn_head(network: Network, activations: Activations) -> None:
    architecture, x = network.architecture, activations.states[network.depth][0]
    assert activations.logits is not None
    ours = network.own_logits(x)
    true = activations.logits[0].to(ours)
    unknown = (
        "its logits are not the head on its last layer's output: its layers are looped, or "
        "something other than a norm, a scale and a cap follows them"
    )
    require(ours.shape == true.shape, unknown)
    fits = []
    for cap in dict.fromkeys([None, architecture["logit_cap"]]):
        usable = true.abs() < 0.9 * (cap or torch.inf)
        uncapped = true[usable] if cap is None else cap * torch.atanh(true[usable] / cap)
        scale = _factor(uncapped, ours[usable], network.dtype)
        architecture["logit_cap"] = cap
        error = relative_error(network.capped(scale * ours), true).nan_to_num(torch.inf)
        fits.append((float(error), cap is None, scale, cap))
    _, _, architecture["logit_scale"], architecture["logit_cap"] = min(fits)
    require(is_close(network.capped(network.own_logits(x)), true, network.dtype), unknown)
    centres = _centres(network.own_logits, x)
    architecture["norm_centres"] = bool(centres)
    if centres is None:
        architecture["lacks"]["direct"] = "its head is not linear after the final norm"


def learn_heads(network: Network, activations: Activations) -> None:
    for number, a in activations.attention.items():
        shape, mixed = network.shape(number), activations.mixed.get(number)
        if not shape["heads"]:
            continue
        projection = network.layer(number, shape["projection"])
        if (
            mixed is None
            or mixed.shape[-1] % shape["heads"]
            or not is_close(call(projection, mixed), a)
        ):
            network.architecture["lacks"]["heads"] = (
                f"the mixer of layer {number} does not end in its output projection"
            )
        if shape["post_norm"]:
            centres = _centres(_calling(network.layer(number, shape["post_norm"])), a[0])
            shape["post_norm_centres"] = bool(centres)
            if centres is None:
                network.architecture["lacks"]["heads"] = (
                    f"what follows the mixer of layer {number} is no plain norm"
                )


def learn_writes(network: Network, activations: Activations) -> Work[None]:
    """A huge state shows how much of it a layer keeps, and a huge write how much it adds."""
    rows = whole_rows([len(activations.sequences[0])])
    size = HUGE_IN_FLOAT16 if network.dtype == torch.float16 else HUGE
    layers = yield from network.route.layers(activations, range(1, network.depth + 1), rows.length)
    for layer in layers:
        shape = network.shape(layer.number)
        x = rows.take(activations.states[layer.number - 1]).to(network.devices[layer.number])
        signs = torch.where(x.flip(0, 1) > 0, 1.0, -1.0).to(x)
        sizes = [size, 2 * LARGE, LARGE] if network.dtype == torch.float16 else [size]
        probes = torch.stack([each * signs for each in sizes])
        states, writes = torch.cat([probes, x.expand_as(probes)]), torch.cat([0 * probes, probes])
        found = layer.finish_from_write(states, writes, rows).unflatten(0, (2, -1))
        huge, (kept, added) = probes[0], found[:, 0]
        if len(sizes) > 1 and not found[:, 0].isfinite().all():
            huge, (kept, added) = probes[2], found[:, 1] - found[:, 2]
        keep = _factor(kept, huge, x.dtype)
        gain = _factor(added, huge, x.dtype) if shape["mixer"] else 1.0
        is_sum = is_close(keep * huge, kept) and (
            not shape["mixer"] or is_close(gain * huge, added)
        )
        if is_sum and min(abs(keep), abs(gain)) > 1e-3:
            shape["keep"], shape["gain"] = keep, gain
        else:
            network.architecture["lacks"].setdefault(
                "writes", f"layer {layer.number} does not simply add its parts to the stream"
            )


def _factor(scaled: torch.Tensor, plain: torch.Tensor, dtype: torch.dtype) -> float:
    """By least squares, and exactly 1 where it is so within rounding."""
    scaled, plain = scaled.flatten().cpu().double(), plain.flatten().cpu().double()
    factor = float(scaled @ plain / (plain @ plain))
    return 1.0 if abs(factor - 1) < RERUN_TOLERANCE[dtype.itemsize] / 20 else factor


def _calling(module: Envoy) -> Function:
    return lambda x: call(module, x)


def _centres(function: Function, x: torch.Tensor) -> bool | None:
    """Whether the norm in a function centres, or None if shares do not add up either way."""
    offset = x.flip(0) + x.float().std(-1, keepdim=True).to(x)
    true, errors = function(x).float(), []
    for centres in (False, True):
        shares, bias = at_scale_of(x, torch.stack([offset, x - offset]), function, centres)
        errors.append(float(relative_error(shares.sum(0) + bias, true)))
    return errors[1] < errors[0] if min(errors) <= RERUN_TOLERANCE[x.dtype.itemsize] else None
