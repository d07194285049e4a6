"""The paper's studies, on any model and any text. They use a frame's public methods alone.

Each takes a frame and a text (a ``Path``, a string, a list of strings, ids, or None for a short
bundled one), and returns a ``Study``. Further options are those of ``Protocol``.
"""

from .attribution_study import attribution
from .checkpoints_study import checkpoints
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
    "directions",
    "probe",
    "readings",
    "selectivity",
    "steering",
    "substitution",
]
