"""The one place that decides whether a model has changed since it was checked and calibrated.

Every call takes a stamp of the modules, their settings, their hooks and every weight. A new stamp
means a new check. It means a new fingerprint only if the model now computes something else.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any

import torch

from ..engine.compare import relative_error
from ..engine.torch_internals import global_hook_tables, hook_tables
from ..errors import first_line, is_out_of_memory
from ..support.storage import digest
from .adapters import adapter_weights, unusual_adapters
from .checksums import Checksums
from .identity import weight_hashes
from .structure import unreadable

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# Relative changes of the logits: above what reruns differ by, and above rounding to bfloat16.
RERUN_NOISE, ROUNDING_NOISE = 1e-5, 0.05
# Its mode, weights, children and hooks, which do not count or are stamped apart.
MODULES_OWN = frozenset(vars(torch.nn.Module()))
Plain = bool | int | float | str | None


class Watch:
    """``weights`` identifies what the model computes. ``changes`` counts new stamps.

    Unless it ``counts_adapters``, they are off, and the model is the one that they were added to.
    """

    def __init__(
        self, module: PreTrainedModel, probe_ids: list[int], counts_adapters: bool = True
    ) -> None:
        self.module, self.probe_ids = module, probe_ids
        self.counts_adapters = counts_adapters
        self.changes = 0
        self.weights = ""
        self.weights_in_memory = (
            ""  # what format version 1 stored for an offloaded or quantised model
        )
        self.modules = self._modules()
        self._stamp: Any = None
        self._sums: Checksums | None = None
        self._first_logits: dict[str, torch.Tensor] = {}
        self._altered: tuple[torch.Tensor, str] | None = None

    def look(self, nnsight_edits: int) -> None:
        self.modules = self._modules()
        tensors = list(self.module.state_dict(keep_vars=True).values())
        held = set(map(id, tensors))
        # Such as rotary frequencies, which no checkpoint holds.
        others = [each for each in self.module.buffers() if id(each) not in held]
        settings = [_settings(each, others) for each in self.module.modules()]
        sums = Checksums(tensors, others)
        hooks = [list(table) for table in self._hook_tables()]
        # What a hook does can change with a variable of the caller's, which no stamp shows.
        hooked = self._logits() if any(hooks) else None
        config = repr(vars(self.module.config))
        stamp = [self.modules, settings, config, hooks, nnsight_edits, _hash(hooked)]
        has_same_weights, has_same_others = sums.equal(self._sums)
        if stamp == self._stamp and has_same_weights and has_same_others:
            return
        if not has_same_weights:
            left_out = [] if self.counts_adapters else adapter_weights(self.module)
            self._hashes = weight_hashes(self.module, left_out)
        self._fingerprint(hooked)
        self._stamp, self._sums, self.changes = stamp, sums, self.changes + 1

    def _fingerprint(self, hooked: torch.Tensor | None) -> None:
        adapters = unusual_adapters(self.module) if self.counts_adapters else []
        weights = digest([each for each, _ in self._hashes] + adapters)
        with self._without_hooks():
            bare = self._logits()
        logits = bare if hooked is None else hooked
        first = self._first_logits.setdefault(weights, bare)
        if _differ(logits, bare, RERUN_NOISE) or _differ(bare, first, ROUNDING_NOISE):
            if self._altered is None or _differ(logits, self._altered[0], RERUN_NOISE):
                self._altered = (logits, _hash(logits))
            self.weights = self.weights_in_memory = digest([weights, self._altered[1]])
        else:
            self.weights = weights
            held = [each for each, is_held in self._hashes if is_held]
            self.weights_in_memory = digest(held + adapters)

    def _modules(self) -> list[tuple[str, Any, type]]:
        return [(name, each, type(each)) for name, each in self.module.named_modules()]

    def _logits(self) -> torch.Tensor:
        weight = next(self.module.parameters())
        ids = torch.tensor([self.probe_ids], device="cpu" if weight.is_meta else weight.device)
        try:
            with evaluating(self.module):
                return self.module(input_ids=ids, use_cache=False).logits.float().cpu()
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise unreadable(f"its own pass on token ids fails ({first_line(error)})") from error

    def _hook_tables(self) -> list[dict[int, Any]]:
        tables = [table for module in self.module.modules() for table in hook_tables(module)]
        return global_hook_tables() + tables

    @contextmanager
    def _without_hooks(self) -> Iterator[None]:
        kept = [(table, dict(table)) for table in self._hook_tables() if table]
        try:
            for table, _ in kept:
                table.clear()
            yield
        finally:
            for table, hooks in kept:
                table.update(hooks)


@contextmanager
def evaluating(module: PreTrainedModel) -> Iterator[None]:
    """Uncompiled and at full precision, without gradients or dropout. All is then put back."""
    training = [each for each in module.modules() if each.training]
    try:
        for each in training:
            each.training = False
        with torch.no_grad(), torch.compiler.set_stance("force_eager"), _full_precision():
            yield
    finally:
        for each in training:
            each.training = True


@contextmanager
def _full_precision() -> Iterator[None]:
    """TF32 keeps ten bits of a float32 product, too few for our checks and our differences."""
    libraries: list[Any] = [
        torch.backends.cuda.matmul,
        getattr(torch.backends.mkldnn, "matmul", None),
    ]
    overall = None
    with _nothing_inherited():
        by_library = {
            each: each.fp32_precision for each in libraries if hasattr(each, "fp32_precision")
        }
        with suppress(RuntimeError):  # it has no one value once the libraries were set apart
            overall = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        if overall is not None:
            torch.set_float32_matmul_precision(overall)
        for library, precision in by_library.items():
            library.fp32_precision = precision


@contextmanager
def _nothing_inherited() -> Iterator[None]:
    """A library without a setting of its own shows the one above it, and must not keep that."""
    above: list[Any] = [torch.backends, torch.backends.cudnn]
    with ExitStack() as stack:
        for each in (level for level in above if hasattr(level, "fp32_precision")):
            if (precision := each.fp32_precision) != "none":
                stack.callback(setattr, each, "fp32_precision", precision)
                each.fp32_precision = "none"
        yield


def _settings(module: PreTrainedModel, tensors: list[torch.Tensor]) -> list[Any]:
    """Its plain attributes, such as a scale or which adapter is on, and its own ``forward``.

    Those that are tensors are named here, and added to ``tensors``.
    """
    found: list[Any] = [vars(module).get("forward")]
    for name, value in vars(module).items():
        if name in MODULES_OWN:
            continue
        items = value.values() if type(value) is dict else value if type(value) is list else [value]
        if all(isinstance(item, Plain) for item in items):
            found.append((name, repr(value)))
        elif isinstance(value, torch.Tensor) and value.dim() < 2:  # larger ones are what hooks keep
            found.append(name)
            tensors.append(value)
    return found


def _differ(one: torch.Tensor, other: torch.Tensor, noise: float) -> bool:
    return one.shape != other.shape or bool(relative_error(one, other) > noise)


def _hash(logits: torch.Tensor | None) -> str:
    return "" if logits is None else hashlib.sha256(logits.contiguous().numpy().data).hexdigest()
