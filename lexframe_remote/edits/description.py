"""How results name the edits that they were made under."""

from __future__ import annotations

from typing import Self

from ..support.records import storable

OWN = "<each prompt's own>"


@storable
class Description(str):
    """An edit's text, such as ``Ablate(layer=10, ..)``, with two other ways to say it.

    ``caption`` adds what a reader needs, such as the block. ``general`` leaves out the positions
    and sources, which may differ among the prompts of one experiment.
    """

    caption: str
    general: str

    def __new__(cls, text: str, caption: str | None = None, general: str | None = None) -> Self:
        made = super().__new__(cls, text)
        made.caption = caption or text
        made.general = general or text
        return made

    def followed_by(self, words: str) -> Description:
        return Description(self + words, self + words + self._note(), self.general + words)

    def generalised(self) -> Description:
        """For a mean over prompts. The caption keeps what it added."""
        return Description(self.general, self.general + self._note())

    def _note(self) -> str:
        return self.caption.removeprefix(self)

    def stored_fields(self) -> dict[str, str]:
        return {"text": str(self), "caption": self.caption, "general": self.general}
