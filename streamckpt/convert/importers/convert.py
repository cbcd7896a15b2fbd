"""The import from start to end: a file or folder of another tool becomes a checkpoint of one rank."""

from __future__ import annotations

from typing import NamedTuple

import torch
from msgspec.structs import replace

from streamckpt.base.progress import Progress
from streamckpt.convert.importers.contents import ImportSource
from streamckpt.convert.importers.dcp import DcpShards
from streamckpt.convert.importers.hub_folders import fit_model
from streamckpt.convert.importers.lazy_tensors import content_of
from streamckpt.convert.importers.paths import open_path
from streamckpt.convert.importers.recognize import recognize
from streamckpt.convert.importers.sources import open_source
from streamckpt.convert.importers.stream import ImportStream
from streamckpt.engine.host.runtime import Runtime
from streamckpt.engine.write.plan import ArenaCopy, SavePlan, make_plan
from streamckpt.engine.write.single_process import write_checkpoint
from streamckpt.engine.write.world_plan import LocalEntry, WorldEntries
from streamckpt.format.entries import Catalog
from streamckpt.format.records import MetaHead
from streamckpt.state.snapshot.recorder import CapturedState
from streamckpt.storage import StorageOptions


class ImportResult(NamedTuple):
    """The checkpoint that an import committed, and the source that it came from."""

    source: ImportSource
    head: MetaHead
    catalog: Catalog


def import_checkpoint(
    url: str,
    options: StorageOptions,
    runtime: Runtime,
    *,
    step: int | None,
    overwrite: bool,
    keep_keys: bool,
    progress: Progress,
) -> ImportResult:
    """Writes the file or folder at `url` to the run of `runtime` as `step`, one tensor or shard at a time."""
    with open_path(url, options, runtime) as path:
        source = open_source(path)
        for name in source.hub_models:
            fit_model(source, name, keep_keys=keep_keys)
        if step is None:
            step = _default_step(source)
        head, catalog = _write(source, runtime, step, overwrite=overwrite, progress=progress)
    return ImportResult(source, head, catalog)


def _default_step(source: ImportSource) -> int:
    if source.step and source.gives_default_step:
        return source.step
    if source.step:
        source.notes.append(
            f"The source had completed {source.step} steps. To resume there, pass --step {source.step}."
        )
    return 0


def _write(
    source: ImportSource, runtime: Runtime, step: int, *, overwrite: bool, progress: Progress
) -> tuple[MetaHead, Catalog]:
    captured, lazy_tensors = recognize(source)
    dcp_tensors = {}
    for index, tensor in lazy_tensors.items():
        content = content_of(tensor)
        if isinstance(content, DcpShards):
            dcp_tensors[index] = content
    plan = _plan_one_rank(captured, dcp_tensors)

    def read_box(copy: ArenaCopy) -> torch.Tensor:
        if copy.source in dcp_tensors:
            return dcp_tensors[copy.source].read(copy.part)
        if copy.source in lazy_tensors:
            return lazy_tensors[copy.source]
        return captured.sources[copy.source].views[copy.part]

    progress.begin(plan.size)
    stream = ImportStream(plan.copies, read_box, runtime.pool, progress)
    values = {plan.indices[index]: value for index, value in captured.values.items()}
    head = runtime.run(
        write_checkpoint(runtime.storage, runtime.pool, stream, plan, values, step, metrics={}, overwrite=overwrite)
    )
    return head, plan.catalog


def _plan_one_rank(captured: CapturedState, dcp_tensors: dict[int, DcpShards]) -> SavePlan:
    """Plans a save by one rank, in which each of DCP's shards stays a box of its own and need not be joined to any."""
    entries = list(captured.entries)
    box_table = list(captured.box_table)
    for index, shards in dcp_tensors.items():
        if len(shards.boxes) > 1:
            sharded = replace(entries[index].entry, scope="sharded")
            entries[index] = LocalEntry(sharded, boxes=len(box_table))
            box_table.append(shards.boxes)
    world = WorldEntries(schemas=[entries], schema_of=[0], tables=[box_table])
    return make_plan(world, rank=0)
