"""Choose a device and a dtype, see that the model fits, and load its weights."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import nnsight
import psutil
import torch
import transformers

from ..engine import torch_internals
from ..engine.nnsight_internals import module_of
from ..engine.types import Architecture
from ..errors import InputError, LexFrameError, first_line, is_out_of_memory
from ..support.launcher import launched
from ..support.progress import Reporter
from ..support.selection import DTYPES, one_of, size_text
from .checkpoint import Checkpoint
from .hub import Source, explain_hub_error
from .limits import calibration_bytes
from .structure import unreadable

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

TASK, WRAPPERS_TASK = "text-generation", "image-text-to-text"
AUTO_CLASSES = {
    TASK: transformers.AutoModelForCausalLM,
    WRAPPERS_TASK: transformers.AutoModelForImageTextToText,
}


@dataclass(frozen=True)
class Placement:
    device: str
    dtype: str
    needed_bytes: int
    download_bytes: int
    spare_bytes: int  # on each device, beside the weights and a calibration


def dtype_name(dtype: Any) -> str | None:
    return None if dtype is None else one_of(str(dtype).removeprefix("torch."), DTYPES, "dtype")


def choose_device(device: Any) -> str:
    best = "cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else "cpu"
    if device is None or (device == "auto" and best != "cuda"):
        return best
    if device == "auto":
        return "auto"
    with suppress(RuntimeError, TypeError):
        asked = torch.device(device)
        count = torch.cuda.device_count() if asked.type == "cuda" else 1
        if asked.type in ("cpu", best) and (asked.index or 0) < count:
            return str(asked)
    usable = ", ".join(dict.fromkeys([best, "cpu", "auto"]))
    raise InputError(f"This machine has no device {str(device)!r}. Choose from {usable}.")


def memory_of(device: str) -> int:
    """What a model may take. Memory that torch has cached, and no tensor uses, is free."""
    if device == "auto":
        return sum(memory_of(f"cuda:{index}") for index in range(torch.cuda.device_count()))
    if device.startswith("cuda"):
        index = torch.device(device).index or 0
        cached = torch.cuda.memory_reserved(index) - torch.cuda.memory_allocated(index)
        return torch.cuda.mem_get_info(index)[0] + cached
    if device.startswith("mps"):
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    total = psutil.virtual_memory().total
    with suppress(OSError, ValueError):  # a container's limit
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


def place(
    source: Source,
    config: PretrainedConfig,
    architecture: Architecture,
    *,
    device: Any,
    dtype: str | None,
    budget: int,
    force: bool,
    reporter: Reporter,
) -> Placement:
    """Refuse a model that cannot fit, before its download."""
    device = _own_gpu(choose_device(device))
    count = architecture["parameters"]
    checkpoint = Checkpoint(source, config, count)
    stored = checkpoint.dtype()
    # Without a GPU's kernels, transformers unpacks quantised weights.
    stays_packed = checkpoint.is_quantised and device not in ("cpu", "mps")
    calibration = calibration_bytes(architecture)
    available = memory_of(device)

    def weights(name: str) -> int:
        return checkpoint.size() if stays_packed else count * getattr(torch, name).itemsize

    def needed(name: str) -> int:
        return weights(name) + calibration + min(budget, weights(name))

    if dtype is None:
        dtype = "float32" if device == "cpu" and needed("float32") <= available else stored
        if device == "cpu" and dtype != "float32" and needed(dtype) <= available:
            reporter.say(f"{source.name} does not fit in float32, so it runs in {dtype}.")
    download = 0 if source.weight_files() else checkpoint.size()
    if needed(dtype) > available and not force:
        size = f"is a download of {size_text(download)} and " if download else ""
        raise LexFrameError(
            f"{source.name} {size}needs {size_text(needed(dtype))} of memory in {dtype}; the "
            f"{device} device has {size_text(available)}. Use --remote (remote=True) to run it on "
            "NDIF, or --force (force=True) to try anyway."
        )
    devices = torch.cuda.device_count() if device == "auto" else 1
    spare = (available - weights(dtype) - calibration) // devices
    return Placement(device, dtype, needed(dtype), download, spare)


def _own_gpu(device: str) -> str:
    """Under a launcher, each process of a machine takes its own, unless it was given one alone."""
    if device != "cuda" or (process := launched()) is None:
        return device
    return f"cuda:{process.local_rank % torch.cuda.device_count()}"


def free_beside(module: PreTrainedModel) -> int | None:
    """What is free on the fullest of a loaded model's GPUs. None without one that can tell."""
    devices = {str(weight.device) for weight in module.parameters()}
    with suppress(AssertionError, AttributeError, RuntimeError):
        gpus = (each for each in devices if each.startswith(("cuda", "mps")))
        return min(map(memory_of, gpus), default=None)
    return None


def load(source: Source, placement: Placement, reporter: Reporter) -> Any:
    """The transformers model."""
    where: dict[str, Any] = {"pretrained_model_name_or_path": source.folder}
    downloads = source.commit is not None and not source.weight_files()
    if downloads:
        reporter.say(
            f"{source.name} is a download of {size_text(placement.download_bytes)} and needs "
            f"{size_text(placement.needed_bytes)} of memory in {placement.dtype}. "
            "With --remote (remote=True), NDIF runs it and no weights are downloaded."
        )
        where = {"pretrained_model_name_or_path": source.name, "revision": source.commit}
    if placement.device != "cpu":
        where["device_map"] = placement.device
    try:
        with _quietly(keep_bars=downloads):
            module, report = AUTO_CLASSES[tasks_by_class(source.config())[0][0]].from_pretrained(
                **where, dtype=getattr(torch, placement.dtype), output_loading_info=True
            )
    except Exception as error:
        if is_out_of_memory(error):
            raise LexFrameError(
                f"The {placement.device} device ran out of memory while {source.name} was loaded. "
                "Free some, choose a smaller --dtype, or use --remote."
            ) from None
        if downloads and isinstance(error, OSError) and error.errno is None:
            raise explain_hub_error(error, source.name, source.revision) from None
        raise LexFrameError(
            f"Cannot load the weights of {source.name}: {first_line(error)}. "
            "Fetch or save them again, or use --remote."
        ) from None
    if report["missing_keys"]:
        raise InputError(
            f"{source.name} lacks weights such as {min(report['missing_keys'])}, which would be "
            "random. Give a complete causal language model."
        )
    return module


def skeleton(config: PretrainedConfig, task: str | None = None) -> Any:
    """The model's modules, without weights."""
    kind = AUTO_CLASSES[task or tasks_by_class(config)[0][0]]
    try:
        with _quietly(), torch.device("meta"):
            return kind.from_config(copy.deepcopy(config), trust_remote_code=False)
    except Exception as error:
        raise unreadable(f"transformers cannot build it ({first_line(error)})") from None


def tasks_by_class(config: PretrainedConfig) -> list[list[str]]:
    """The tasks that can load this model, grouped by the modules that they build, ours first."""
    classes = {
        task: known[type(config)]
        for task, known in (
            (TASK, transformers.MODEL_FOR_CAUSAL_LM_MAPPING),
            (WRAPPERS_TASK, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING),
        )
        if type(config) in known
    }
    if not classes:
        raise unreadable(f"the type {config.model_type!r} is no causal language model")
    kinds = dict.fromkeys(classes.values())
    return [[task for task in classes if classes[task] is kind] for kind in kinds]


def unwrapped(model: PreTrainedModel) -> Any:
    """The model inside a ``torch.compile`` or a ``PeftModel``, whose adapters are in its layers."""
    module = module_of(model)
    if (inner := torch_internals.uncompiled(module)) is not None:
        return unwrapped(inner)
    if not hasattr(type(module), "get_base_model"):
        return model
    adapter = module.active_peft_config
    if adapter.is_prompt_learning or getattr(adapter, "alora_invocation_tokens", None):
        raise unreadable("its adapter acts on the prompt, outside the layers")
    return unwrapped(module.get_base_model())


def wrap(module: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> Any:
    """The nnsight model. Its pipeline writes into the configurations, so those are put back."""
    kept = {name: getattr(module, name, None) for name in ("config", "generation_config")}
    contents = {name: dict(vars(value)) for name, value in kept.items() if value is not None}
    device = {} if getattr(module, "hf_device_map", None) else {"device": module.device}
    try:
        with _quietly():
            return nnsight.TransformersModel(module, task=TASK, tokenizer=tokenizer, **device)
    finally:
        for name, content in contents.items():
            vars(kept[name]).clear()
            vars(kept[name]).update(content)
            setattr(module, name, kept[name])


def weightless(
    source: Source, config: PretrainedConfig, task: str, tokenizer: PreTrainedTokenizerBase
) -> Any:
    if task != TASK:
        return wrap(skeleton(config, task), tokenizer)
    with _quietly():
        return nnsight.TransformersModel(str(source.folder), task=TASK, tokenizer=tokenizer)


@contextmanager
def eager_attention(module: PreTrainedModel) -> Iterator[None]:
    """In place of sdpa, which takes the same masks. Other kernels stay."""
    configs = {id(each.config): each.config for each in module.modules() if hasattr(each, "config")}
    fused = [
        each for each in configs.values() if getattr(each, "_attn_implementation", "") == "sdpa"
    ]
    try:
        for config in fused:
            config._attn_implementation = {"": "eager"}  # this form leaves its sub-configurations
        yield
    finally:
        for config in fused:
            config._attn_implementation = {"": "sdpa"}


@contextmanager
def _quietly(keep_bars: bool = False) -> Iterator[None]:
    logging = transformers.utils.logging
    verbosity, hides_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    hides_bars = hides_bars and not keep_bars
    logging.set_verbosity(logging.CRITICAL)
    if hides_bars:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if hides_bars:
            logging.enable_progress_bar()
