"""Read, attribute and steer a language model's hidden states, on this machine or on NDIF.

    import lexframe_remote as lfr

    frame = lfr.LexFrame("smollm2")
    frame.read("The Eiffel Tower is located in the city of", order=0).tokens

Names are imported on first use, so that the command's help needs no torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import InputError, LexFrameError, LexFrameWarning, RemoteError
from .version import VERSION as __version__

if TYPE_CHECKING:
    from . import studies
    from .fitting.calibration import Calibration
    from .fitting.lens import Lens
    from .frame import LexFrame
    from .models.structure import Structure
    from .operations.jobs import Job
    from .results import load
    from .results.base import Info
    from .results.interventions import Attribution, Generation, Patching, Steering
    from .results.ledger import Ledger
    from .results.readings import Comparison, Reading
    from .results.score import Score
    from .results.study import Study
    from .results.summary import Summary, summarise
    from .results.vectors import Directions, VectorReading
    from .support.selection import block
    from .text.answers import Answer
    from .text.edits import Ablate, Add, Contrast, Patch, Remove, Swap
    from .text.inputs.prompt_files import read_prompts
    from .text.places import At
    from .text.prompts import Prompt
    from .text.token_sets import AnyOf, Word
    from .text.vector_files import Vectors, load_vectors

_MODULES = {
    "text.answers": ["Answer"],
    "fitting.calibration": ["Calibration"],
    "text.edits": ["Ablate", "Add", "Contrast", "Patch", "Remove", "Swap"],
    "text.places": ["At"],
    "text.token_sets": ["AnyOf", "Word"],
    "results.ledger": ["Ledger"],
    "text.vector_files": ["Vectors", "load_vectors"],
    "results.score": ["Score"],
    "results.summary": ["Summary", "summarise"],
    "models.structure": ["Structure"],
    "frame": ["LexFrame"],
    "text.inputs.prompt_files": ["read_prompts"],
    "operations.jobs": ["Job"],
    "fitting.lens": ["Lens"],
    "text.prompts": ["Prompt"],
    "results.base": ["Info"],
    "results": ["load"],
    "results.interventions": ["Attribution", "Generation", "Patching", "Steering"],
    "results.readings": ["Comparison", "Reading"],
    "results.study": ["Study"],
    "results.vectors": ["Directions", "VectorReading"],
    "support.selection": ["block"],
}

__all__ = [
    "Ablate",
    "Add",
    "Answer",
    "AnyOf",
    "At",
    "Attribution",
    "Calibration",
    "Comparison",
    "Contrast",
    "Directions",
    "Generation",
    "Info",
    "InputError",
    "Job",
    "Ledger",
    "Lens",
    "LexFrame",
    "LexFrameError",
    "LexFrameWarning",
    "Patch",
    "Patching",
    "Prompt",
    "Reading",
    "RemoteError",
    "Remove",
    "Score",
    "Steering",
    "Structure",
    "Study",
    "Summary",
    "Swap",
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
