"""A model on an NDIF server. This machine holds its configuration and tokenizer alone."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

import torch
from transformers import GenerationConfig

from ..context import current
from ..engine.nnsight_internals import module_of
from ..engine.protocols import Reply, Request
from ..errors import InputError, LexFrameError
from ..models import hub, limits, loading
from ..models.architecture import describe
from ..support.progress import Reporter
from ..support.selection import size_text
from . import trace
from .base import Backend, FrameOptions
from .borrowing import sent_edits_in
from .faults import JobCrashed, failure
from .server import Deployment, Server, model_key

if TYPE_CHECKING:
    from transformers import PretrainedConfig


class RemoteBackend(Backend):
    is_remote = True

    def __init__(
        self, model: Any, server: Server, options: FrameOptions, reporter: Reporter
    ) -> None:
        if not isinstance(model, str | os.PathLike):
            raise InputError("A server runs its own copy of a model. Give the model's name.")
        if options.device is not None:
            raise InputError("A server chooses its own device. Leave the device out.")
        self.server = server
        try:
            source = hub.locate(os.fspath(model), options.revision)
        except hub.UnknownModel as error:
            raise LexFrameError(
                f"{error.name} is not hosted on {server.host}, or the Hub does not give out its "
                f"tokenizer. {server.suggest(error.name)}"
            ) from None
        config = source.config()
        self._config, self._tasks = config, _hosted_tasks(config, source.name, server)
        architecture = describe(
            config,
            lambda: loading.skeleton(config, self._tasks[0]),
            options.route,
            options.structure,
        )
        super().__init__(source, config, architecture, options, reporter)
        self._plan_memory(is_sandboxed=False)

    @cached_property
    def model(self) -> Any:
        assert self.source
        tokenizer = self.vocabulary.copy_of_tokenizer()
        return loading.weightless(self.source, self._config, self._tasks[0], tokenizer)

    @cached_property
    def deployment(self) -> Deployment | None:
        """The one most likely to take a job. The server does not list every model it could run."""
        known = self.server.known_deployments()
        is_listed = any(each.name.lower() == self.name.lower() for each in known)
        name = self.name if is_listed else self._current_name
        matching = [
            each
            for each in known
            if each.name.lower() == name.lower()
            and (each.revision or "main") == (self.options.revision or "main")
            and each.task in (None, *self._tasks)
            and each.key
        ]
        found = max(
            matching,
            key=lambda each: (each.pinned, each.running, each.task == self._tasks[0]),
            default=None,
        )
        if found:
            self.server.time_limit = found.time_limit
        return found

    @cached_property
    def _current_name(self) -> str:
        """A server knows a model by the name that it has on the Hub today."""
        assert self.source
        return self.source.current_name()

    def time_limit(self) -> float | None:
        """None while the server does not list the model, which it does a minute after its start."""
        if self.deployment is None:
            del self.deployment  # ask again next time
            return self.server.time_limit
        return self.deployment.time_limit or math.inf

    def generation_config(self) -> Any:
        return self._generation_config or super().generation_config()

    @cached_property
    def _generation_config(self) -> GenerationConfig | None:
        assert self.source
        file = self.source.generation_file()
        return file and GenerationConfig.from_pretrained(file.parent)

    def crash_of(self, error: Exception) -> str | None:
        return error.cause if isinstance(error, JobCrashed) else None

    def execute(self, request: Request, title: str = "") -> Reply[Any]:
        current().check()
        job_id = self.submit(request)
        files = function_files(arguments for _, arguments in request["programs"])
        with self.reporter.status() as show:
            reply = collect(self.server, job_id, self.name, files, show, is_new=True)
        self._require_dtype(reply["dtype"])
        self._plan_memory(reply.get("is_sandboxed", False))
        return reply

    def submit(self, request: Request) -> str:
        hosted = self.deployment
        self._require_dtype(hosted.dtype if hosted else None)
        size = sum(tensor.nbytes for tensor in _tensors(request))
        if size > limits.LARGEST_REQUEST:
            raise self.server.too_large(size)
        payload = trace.pack(
            self.model, request, bool(function_files(each for _, each in request["programs"]))
        )
        key = (
            hosted.key
            if hosted and hosted.key
            else model_key(self._current_name, self.options.revision, self._tasks[0])
        )
        with self.reporter.status() as show:
            show(f"sending {size_text(len(payload))} to {self.server.host}")
            return self.server.submit(trace.envelope(key, self._attention(request)), payload)

    def _attention(self, request: Request) -> str:
        """Only eager attention caps scores, and newer servers refuse any other for such a model."""
        is_capped = getattr(self._config.get_text_config(), "attn_logit_softcapping", None)
        if is_capped or request["wants_eager"]:
            return "eager"
        return str(module_of(self.model).config._attn_implementation)

    def _plan_memory(self, is_sandboxed: bool) -> None:
        """Our own tensors count against the model's cap, unless they are in a sandbox."""
        chosen = self.options.memory_budget
        self.call_budget = chosen or min(
            limits.DEFAULT_MEMORY, limits.server_spare(self.architecture)
        )
        self.memory_budget = chosen or (limits.SANDBOX_MEMORY if is_sandboxed else self.call_budget)

    def _require_dtype(self, found: str | None) -> None:
        if found and self.options.dtype not in (None, found):
            raise InputError(
                f"{self.server.host} runs {self.name} in {found}, not {self.options.dtype}. "
                "Leave the dtype out."
            )


def _hosted_tasks(config: PretrainedConfig, name: str, server: Server) -> list[str]:
    """A multimodal model has other modules by task, so the server's own copy decides."""
    choices = loading.tasks_by_class(config)
    if len(choices) > 1:
        listed = [each for each in server.known_deployments() if each.name.lower() == name.lower()]
        for deployment in sorted(listed, key=lambda each: (not each.pinned, not each.running)):
            for tasks in choices:
                if deployment.task in tasks:
                    return tasks
    return choices[0]


def collect(
    server: Server,
    job_id: str,
    model: str,
    files: list[str],
    show: Callable[[str], None],
    is_new: bool,
) -> Reply[Any]:
    answer = server.wait(job_id, show, is_new)
    if answer["status"] == "ERROR":
        raise failure(server, answer["description"], model, files)
    show(f"downloading from {server.host}")
    return cast(Reply, server.download(job_id, answer))


def function_files(all_arguments: Iterable[Mapping[str, Any]]) -> list[str]:
    """The source files of the user's edit functions and metrics."""
    all_arguments = list(all_arguments)
    functions = [each for sent in sent_edits_in(all_arguments) for each in sent["functions"]]
    functions += [task["metric"] for task in all_arguments if callable(task.get("metric"))]
    codes = [
        getattr(getattr(function, "func", function), "__code__", None) for function in functions
    ]
    return sorted({code.co_filename if code else "" for code in codes})


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            if not isinstance(item, int):
                yield from _tensors(item)
