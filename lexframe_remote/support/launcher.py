"""Which of several processes this is, as torchrun, accelerate or SLURM's srun has said."""

from __future__ import annotations

import os
from typing import NamedTuple

# The names of a process's rank, of how many there are, and of its rank on its own machine.
BY_TORCH = ("RANK", "WORLD_SIZE", "LOCAL_RANK")
BY_SRUN = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")
RESTART_COUNTS = ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT")


class Process(NamedTuple):
    rank: int
    total: int
    local_rank: int
    is_restarted: bool


def launched() -> Process | None:
    """None for a process by itself.

    A batch script has SLURM's number of tasks too, but no step. An interactive shell has a step,
    and is its only task that runs.
    """
    by_srun = () if "SLURM_PTY_PORT" in os.environ else (BY_SRUN,)
    for names in (BY_TORCH, *by_srun):
        rank, total, local_rank = map(_number, names)
        if rank is not None and total is not None:
            is_restarted = any(map(_number, RESTART_COUNTS))
            process = Process(rank, total, local_rank or 0, is_restarted)
            return process if total > 1 and rank < total else None
    return None


def _number(name: str) -> int | None:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else None
