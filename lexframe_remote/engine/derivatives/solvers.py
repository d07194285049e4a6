"""Two solvers of  min |J delta - s|^2 + damping |delta|^2,  for targets s as rows [tokens, d].

They give different vectors, since LSMR stops early. Neither ever stands in for the other.
"""

from __future__ import annotations

import torch

RELATIVE_DAMPING = 1e-3
LSMR_STEPS = 30


def damping_for(jacobian: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """[tokens, 1]"""
    pulled = (targets @ jacobian).square().sum(1, keepdim=True)
    return RELATIVE_DAMPING * pulled / targets.square().sum(1, keepdim=True)


def exact(jacobian: torch.Tensor, targets: torch.Tensor, damping: torch.Tensor) -> torch.Tensor:
    eigenvalues, basis = torch.linalg.eigh(jacobian.T @ jacobian)
    return (targets @ jacobian @ basis / (eigenvalues.clamp_min(0) + damping)) @ basis.T


def lsmr(
    jacobian: torch.Tensor, targets: torch.Tensor, damping: torch.Tensor, steps: int = LSMR_STEPS
) -> torch.Tensor:
    """LSMR from zero (Fong and Saunders, 2011), with the names of their algorithm."""
    u, beta = _unit(targets)
    v, alpha = _unit(u @ jacobian)
    alpha_bar, zeta_bar = alpha, alpha * beta
    rho = rho_bar = c_bar = torch.ones_like(alpha)
    s_bar = torch.zeros_like(alpha)
    h, h_bar, solution = v, torch.zeros_like(v), torch.zeros_like(v)
    for _ in range(steps):
        u, beta = _unit(v @ jacobian.T - alpha * u)
        v, alpha = _unit(u @ jacobian - beta * v)
        previous_rho, previous_rho_bar = rho, rho_bar

        alpha_hat = (alpha_bar.square() + damping).sqrt()
        rho = torch.hypot(alpha_hat, beta)
        theta, alpha_bar = beta / rho * alpha, alpha_hat / rho * alpha

        theta_bar, turned = s_bar * rho, c_bar * rho
        rho_bar = torch.hypot(turned, theta)
        c_bar, s_bar = turned / rho_bar, theta / rho_bar
        zeta, zeta_bar = c_bar * zeta_bar, -s_bar * zeta_bar

        h_bar = h - theta_bar * rho / (previous_rho * previous_rho_bar) * h_bar
        solution = solution + zeta / (rho * rho_bar) * h_bar
        h = v - theta / rho * h
    return solution


def _unit(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    length = rows.norm(dim=1, keepdim=True)
    return rows / length.clamp_min(torch.finfo(rows.dtype).tiny), length
