"""The opened route's way to go along with the model's own pass in a sandbox."""

from __future__ import annotations

import torch

from ..edits.layer import EditedLayer
from ..passes.observing import Observer
from .block import open_block


class ObserverOfInputs(Observer):
    """Touches no output within a layer, and makes each write again from the heads.

    NDIF 0.1.2 puts what a sandbox has read back on the first GPU. An input is then moved again by
    its module, but a part's output would meet the stream on the wrong one.
    """

    _dropped: torch.Tensor | None = None  # of the layer that the pass is in

    def sees_mlp(self, layer: int) -> bool:
        return False

    def attention(
        self, layer: int, edits: EditedLayer, dropped: torch.Tensor | None
    ) -> torch.Tensor | int:
        self._dropped = dropped
        if layer in self.with_writes or edits.of("heads"):
            path = self.network.shape(layer)["projection"]
            self.found.mixed[layer] = self.units(layer, "heads", path, edits)
        return 0

    def attention_after_layer(
        self, layer: int, x: torch.Tensor, edits: EditedLayer
    ) -> torch.Tensor:
        """The layer is finished anew at the rows whose MLP is to see an edit."""
        found = self.found
        block = open_block(self.network, layer, 1)
        writer = block.writer()
        found.mixed[layer] = found.mixed[layer].to(x.device)
        found.attention[layer] = writer.output(found.mixed[layer])
        write = found.writes["attention"][layer] = writer.write(found.attention[layer])
        if not edits.of("weights", "attention"):
            return x
        seen, _ = self.edit_attention(layer, edits, writer, self._dropped)
        # The other rows keep the model's own rounding, which their baseline has too.
        if not (is_edited := (seen != write).any(-1)).any():
            return x
        before = found.states[layer - 1].to(x.device)
        return x.index_put(
            (is_edited,), block.finish_from_write(before[is_edited], seen[is_edited])
        )
