"""The edits that users write. Each kind is one class here, and its steps are the engine's."""

from .circuits import Keep
from .masks import Mask
from .patches import Patch
from .states import Add, Noise, Remove, Swap
from .writes import Ablate

__all__ = ["Ablate", "Add", "Keep", "Mask", "Noise", "Patch", "Remove", "Swap"]
