"""Typical attention: the ridge regression of a layer's attention output a on its input y.

    a_hat(y) = a_mean + G (y - y_mean),      G = S_ay (S_yy + ridge * mean(diag S_yy) I)^-1

The ridge is the one that best predicts each half of the sequences from the other. The halves
take the same absolute penalty as the whole, since the best one does not grow with the amount of
text. It holds four d x d moments, and costs one eigendecomposition for each half.

A compact map keeps the directions of G that carry most of the output's variance. Part of G is a
position attending to itself, through weights that the model holds already. So a map "with heads"
first takes out sum_h c_h O_h V_h, fitted by least squares, and compacts only the rest.
"""

from __future__ import annotations

import torch

from .maps import quantise

RIDGE_EXPONENTS = (-7, 3)
RIDGES_PER_DECADE = 8


def precise(x: torch.Tensor) -> torch.Tensor:
    """Float64, which MPS lacks."""
    return (x.cpu() if x.device.type == "mps" else x).double()


class Moments:
    """Means and centred scatters, merged batch by batch, so huge coordinates never cancel.

    Being centred, the scatters can be held in float32 until they are solved.
    """

    def __init__(self) -> None:
        self.count = 0
        self.y_mean = self.a_mean = self.yy = self.ay = torch.zeros((), device="cpu")

    def update(self, y: torch.Tensor, a: torch.Tensor) -> None:
        """Add rows [N, d]."""
        y, a = y.float(), a.float()
        batch = Moments()
        y_mean, a_mean = y.mean(0), a.mean(0)
        y, a = y - y_mean, a - a_mean
        batch.count, batch.y_mean, batch.a_mean = len(y), precise(y_mean), precise(a_mean)
        batch.yy, batch.ay = y.T @ y, a.T @ y
        self.merge(batch)

    def merge(self, other: Moments) -> None:
        """Add the rows of ``other``, which gives up its storage."""
        total = self.count + other.count
        y_shift, a_shift = other.y_mean - self.y_mean, other.a_mean - self.a_mean
        weight = self.count * other.count / total
        y_step, a_step = y_shift.to(other.yy), a_shift.to(other.yy)
        self.yy = other.yy.add_(self.yy).addr_(y_step, y_step, alpha=weight)
        self.ay = other.ay.add_(self.ay).addr_(a_step, y_step, alpha=weight)
        self.y_mean = self.y_mean + y_shift * other.count / total
        self.a_mean = self.a_mean + a_shift * other.count / total
        self.count = total

    def scale_with(self, other: Moments) -> torch.Tensor:
        """The mean diagonal of the scatter of both together."""
        weight = self.count * other.count / (self.count + other.count)
        between = weight * (self.y_mean - other.y_mean).square()
        return (self.yy.diagonal() + other.yy.diagonal() + between).mean().clamp_min(1e-30)


def held_out_errors(train: Moments, test: Moments, ridges: torch.Tensor) -> torch.Tensor:
    """The squared error on ``test`` for each ridge, up to a constant."""
    eigenvalues, basis = torch.linalg.eigh(train.yy)
    inverse = 1 / (eigenvalues.clamp_min(0) + ridges[:, None] * train.scale_with(test))
    y_shift, a_shift = test.y_mean - train.y_mean, test.a_mean - train.a_mean
    fitted = train.ay @ basis
    cross = (torch.addr(test.ay, a_shift, y_shift, alpha=test.count) @ basis).mul_(fitted).sum(0)
    fitted = fitted.T @ fitted
    fitted *= basis.T @ (torch.addr(test.yy, y_shift, y_shift, alpha=test.count) @ basis)
    return ((inverse @ fitted) * inverse).sum(1) - 2 * inverse @ cross


def solve(even: Moments, odd: Moments) -> tuple[torch.Tensor, torch.Tensor, Moments]:
    """G, the ridge chosen, and the moments of both halves, into which they are merged."""
    for half in (even, odd):
        half.yy, half.ay = precise(half.yy), precise(half.ay)
    low, high = RIDGE_EXPONENTS
    ridges = torch.logspace(low, high, (high - low) * RIDGES_PER_DECADE + 1).to(even.yy)
    errors = held_out_errors(even, odd, ridges) + held_out_errors(odd, even, ridges)
    ridge = ridges[errors.argmin()]
    penalty = ridge * even.scale_with(odd)
    even.merge(odd)
    regularised = even.yy.clone()
    regularised.diagonal().add_(penalty)
    return torch.linalg.solve(regularised, even.ay, left=False), ridge, even


def ridge_regression(y: torch.Tensor, a: torch.Tensor, sides: torch.Tensor) -> torch.Tensor:
    """G in float32, for rows that fit in memory at once. ``sides`` is each row's half, 0 or 1."""
    halves = (Moments(), Moments())
    for side, half in enumerate(halves):
        half.update(y[sides == side], a[sides == side])
    return solve(*halves)[0].float()


def head_shares(
    matrix: torch.Tensor, scatter: torch.Tensor, values: torch.Tensor, output: torch.Tensor
) -> torch.Tensor:
    """The c that brings sum_h c_h O_h V_h nearest to G. ``values`` is V, [heads, width, d]."""
    heads, values = len(values), values.flatten(0, 1)
    weighted = values @ scatter
    products = (output.T @ output).mul_(weighted @ values.T)
    gram = products.unflatten(0, (heads, -1)).unflatten(2, (heads, -1)).sum((1, 3))
    wanted = (output.T @ matrix).mul_(weighted).view(heads, -1).sum(1)
    return torch.linalg.pinv(gram, hermitian=True) @ wanted


def fit(
    even: Moments, odd: Moments, rank: int | None, own: list[torch.Tensor] | None = None
) -> dict[str, torch.Tensor]:
    """The map in the form of ``maps``, full or compact, with its "a_mean" and "ridge".

    A full one also has "y_mean", on which it is centred for half precision.

    ``own`` asks for head shares: it has V [heads, width, d] and its bias, then O and its bias.
    """
    matrix, ridge, both = solve(even, odd)
    rest_mean, extras = both.a_mean, {"a_mean": both.a_mean, "ridge": ridge}
    if own is not None:
        values, value_bias, output, output_bias = map(precise, own)
        shares = extras["head_shares"] = head_shares(matrix, both.yy, values, output)
        at_mean = (values @ both.y_mean + value_bias) * shares[:, None]
        rest_mean = rest_mean - output @ at_mean.flatten() - output_bias
        matrix -= output @ (values * shares[:, None, None]).flatten(0, 1)
    if rank is None:
        stored = {"matrix": matrix.float().contiguous()}
        at_mean = stored["matrix"].to(matrix) @ both.y_mean
        extras["y_mean"] = both.y_mean
    else:
        directions = torch.linalg.eigh(matrix @ both.yy @ matrix.T)[1][:, -rank:].flip(1).T
        up, up_scale = quantise(directions)
        down, down_scale = quantise(directions @ matrix)
        stored = {"up": up, "down": down, "scale": (up_scale * down_scale).float()}
        at_mean = (down.to(matrix) @ both.y_mean * stored["scale"]) @ up.to(matrix)
    extras["bias"] = rest_mean - at_mean
    stored.update({name: value.float() for name, value in extras.items()})
    return {name: value.cpu().clone() for name, value in stored.items()}
