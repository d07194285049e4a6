"""The paper's studies, on any model and any text. They use a frame's public methods alone.

Each takes a frame and a text (a ``Path``, a string, a list of strings, ids, or None for a short
bundled one), and returns a ``Study``. Further options are those of ``Protocol``. The study
``concepts`` is not the paper's, and takes prompts with their unspoken words.
"""

from .attribution_study import attribution
from .checkpoints_study import checkpoints
from .concepts_study import concepts
from .directions_study import directions
from .probe_fit import probe
from .protocol import Protocol
from .readings_study import readings
from .steering_study import selectivity, steering
from .substitution_study import substitution

__all__ = [
    "Protocol",
    "attribution",
    "checkpoints",
    "concepts",
    "directions",
    "probe",
    "readings",
    "selectivity",
    "steering",
    "substitution",
]
