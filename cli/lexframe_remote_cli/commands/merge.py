"""lexframe merge"""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument

import lexframe_remote as lfr

from ..options import require_file
from ..output import Group, ReadingOutput
from ..summary_options import SummaryOptions


def merge(
    shards: Annotated[list[Path], Argument(help="Every file that was saved with --shard.")],
    summing: SummaryOptions,
    output: ReadingOutput,
) -> None:
    """Put a data set's shards together, and write what one process would have written."""
    from lexframe_remote.results.shards import in_order

    for path in shards:
        require_file(path)
    ordered = in_order([(str(path), lfr.load(path)) for path in shards])
    groups = [Group(*group) for shard in ordered for group in shard.groups]
    results = (each for shard in ordered for each in shard)
    leads = (each.first if isinstance(each, lfr.Comparison) else each for each in results)
    summing.require_fit(output, [each.prompt for each in leads])
    summing.write(output, groups, len(groups) > 1, ordered[0].top_k)
