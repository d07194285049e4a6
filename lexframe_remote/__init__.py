"""Read, attribute and steer a language model's hidden states, on this machine or on NDIF.

    import lexframe_remote as lfr

    frame = lfr.LexFrame("smollm2")
    frame.read("The Eiffel Tower is located in the city of", order=0).tokens

Names are imported on first use, so that the command's help needs no torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .context import Context
from .errors import InputError, LexFrameError, LexFrameWarning, RemoteError, Stopped
from .version import VERSION as __version__

if TYPE_CHECKING:
    from . import studies
    from .datasets.prompt_files import read_prompts
    from .dictionaries.files import Vectors, load_vectors
    from .edits import Ablate, Add, Keep, Mask, Noise, Patch, Remove, Swap
    from .fitting.calibration import Calibration
    from .fitting.lens import Lens
    from .frame import LexFrame
    from .models.structure import Structure
    from .operations.jobs import Job
    from .operations.reader import Reader
    from .results import load
    from .results.base import Info
    from .results.circuits import Attention, Paths, Sweep
    from .results.diffs import Diff
    from .results.edges import Circuit, Faithfulness
    from .results.examples import Examples
    from .results.interventions import Attribution, Generation, Generations, Patching
    from .results.ledger import Ledger
    from .results.readings import Comparison, Reading
    from .results.score import Score
    from .results.shards import Shard
    from .results.steering import Steering
    from .results.study import Study
    from .results.summarising import summarise
    from .results.summary import Summary
    from .results.vectors import Directions, VectorReading
    from .support.selection import block
    from .text.answers import Answer
    from .text.positions import At
    from .text.prompts import Prompt
    from .text.targets import AnyOf, Contrast, Word
    from .views.live_page import LivePage

_MODULES = {
    "text.answers": ["Answer"],
    "fitting.calibration": ["Calibration"],
    "edits": ["Ablate", "Add", "Keep", "Mask", "Noise", "Patch", "Remove", "Swap"],
    "results.circuits": ["Attention", "Paths", "Sweep"],
    "results.diffs": ["Diff"],
    "results.examples": ["Examples"],
    "results.edges": ["Circuit", "Faithfulness"],
    "text.positions": ["At"],
    "text.targets": ["AnyOf", "Contrast", "Word"],
    "results.ledger": ["Ledger"],
    "dictionaries.files": ["Vectors", "load_vectors"],
    "results.score": ["Score"],
    "results.shards": ["Shard"],
    "results.summary": ["Summary"],
    "results.summarising": ["summarise"],
    "models.structure": ["Structure"],
    "frame": ["LexFrame"],
    "datasets.prompt_files": ["read_prompts"],
    "operations.jobs": ["Job"],
    "fitting.lens": ["Lens"],
    "text.prompts": ["Prompt"],
    "results.base": ["Info"],
    "results": ["load"],
    "results.interventions": ["Attribution", "Generation", "Generations", "Patching"],
    "results.steering": ["Steering"],
    "operations.reader": ["Reader"],
    "results.readings": ["Comparison", "Reading"],
    "results.study": ["Study"],
    "results.vectors": ["Directions", "VectorReading"],
    "support.selection": ["block"],
    "views.live_page": ["LivePage"],
}

__all__ = [
    "Ablate",
    "Add",
    "Answer",
    "AnyOf",
    "At",
    "Attention",
    "Attribution",
    "Calibration",
    "Circuit",
    "Comparison",
    "Context",
    "Contrast",
    "Diff",
    "Directions",
    "Examples",
    "Faithfulness",
    "Generation",
    "Generations",
    "Info",
    "InputError",
    "Job",
    "Keep",
    "Ledger",
    "Lens",
    "LexFrame",
    "LexFrameError",
    "LexFrameWarning",
    "LivePage",
    "Mask",
    "Noise",
    "Patch",
    "Patching",
    "Paths",
    "Prompt",
    "Reader",
    "Reading",
    "RemoteError",
    "Remove",
    "Score",
    "Shard",
    "Steering",
    "Stopped",
    "Structure",
    "Study",
    "Summary",
    "Swap",
    "Sweep",
    "VectorReading",
    "Vectors",
    "Word",
    "__version__",
    "block",
    "load",
    "load_vectors",
    "read_prompts",
    "studies",
    "summarise",
]


def __getattr__(name: str) -> Any:
    if name == "studies":
        return import_module(".studies", __name__)
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f".{module}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
