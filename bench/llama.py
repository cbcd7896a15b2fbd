"""A job of many ranks with the shapes of Llama-3-70B and AdamW. Its plans are real, and its receipts are generated."""

import functools
import random
import time
from types import SimpleNamespace

import msgspec
import torch
from torch import nn

from streamckpt import Layout
from streamckpt.engine.read.reader import CheckpointReader
from streamckpt.engine.read.requests import ReadRequest
from streamckpt.engine.write import data_files, plan, stream
from streamckpt.engine.write.world_plan import WorldEntries
from streamckpt.format.boxes import Box
from streamckpt.format.entries import Tensor
from streamckpt.format.envelope import seal
from streamckpt.format.names import RANDOM_STATE_KEY, Patterns
from streamckpt.format.records import Chunk, DataFile, Digest, Receipt, ReceiptHead
from streamckpt.state.restore import restorer, sharing_plan
from streamckpt.state.restore.options import RestoreOptions
from streamckpt.state.restore.wanted_chunks import WantedChunks
from streamckpt.state.snapshot.capture import capture
from streamckpt.state.snapshot.options import CaptureOptions
from streamckpt.state.tensors.cuts import cuts
from streamckpt.state.tensors.layout import local_shape
from streamckpt.state.values.value_types import VALUE_CODEC

TOKEN = "0-0"
_WIDTH, _INNER, _KEYS, _WORDS = 8192, 28672, 1024, 128256
# The shape of each weight, and the dimension that tensor parallelism cuts.
_LAYER = {
    "q": ((_WIDTH, _WIDTH), 0),
    "k": ((_KEYS, _WIDTH), 0),
    "v": ((_KEYS, _WIDTH), 0),
    "o": ((_WIDTH, _WIDTH), 1),
    "gate": ((_INNER, _WIDTH), 0),
    "up": ((_INNER, _WIDTH), 0),
    "down": ((_WIDTH, _INNER), 1),
    "input_norm": ((_WIDTH,), None),
    "attention_norm": ((_WIDTH,), None),
}
_ENDS = {"embed": ((_WORDS, _WIDTH), 0), "norm": ((_WIDTH,), None), "head": ((_WORDS, _WIDTH), 0)}


def _with_tensor_parallelism(shape, dim, rank, size):
    return (Layout(shape) if dim is None else Layout(shape).split(dim, rank % 8, 8)).split(0, rank // 8, size // 8)


SHARDINGS = {
    "FSDP": lambda shape, dim, rank, size: Layout(shape).split(0, rank, size),
    "HSDP": lambda shape, dim, rank, size: Layout(shape).split(0, rank % (size // 8), size // 8),
    "FSDP and TP": _with_tensor_parallelism,
}


def _layouts(sharding, rank, size):
    return {kind: SHARDINGS[sharding](*weight, rank, size) for kind, weight in (_LAYER | _ENDS).items()}


def rank_state(sharding, rank, size, layers):
    """The state and the layouts of one rank. Its memory is never touched, unless something is loaded into it."""
    by_kind, model, layouts = _layouts(sharding, rank, size), nn.Module(), {}
    model.layers = nn.ModuleList(nn.Module() for _ in range(layers))
    owners = [("model", model, _ENDS), *((f"model.layers.{n}", each, _LAYER) for n, each in enumerate(model.layers))]
    for prefix, owner, kinds in owners:
        for kind in kinds:
            owner.add_module(kind, part := nn.Module())
            part.weight = nn.Parameter(torch.empty(local_shape(by_kind[kind])))
            layouts[f"{prefix}.{kind}.weight"] = by_kind[kind]
    optimizer = torch.optim.AdamW(model.parameters())
    for weight in model.parameters():
        moments = {name: torch.empty_like(weight) for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[weight] = {"step": torch.tensor(100.0), **moments}
    return {"model": model, "optim": optimizer}, layouts


def boxes_of(sharding, rank, size):
    """The boxes that one rank holds of each kind of weight."""
    return {kind: tuple(cut.box for cut in cuts(each)) for kind, each in _layouts(sharding, rank, size).items()}


def requests_of(catalog, boxes):
    """What a rank with these `boxes` asks the reader for. It spares building and binding a state for each rank."""
    requests = []
    for number, entry in enumerate(catalog.entries):
        if isinstance(entry, Tensor):
            own_boxes = boxes[entry.path[entry.path.index("weight") - 1]] if entry.shape else [Box.whole(())]
            requests += [ReadRequest(number, 0, box, 0) for box in own_boxes]
    return requests


def holdings_of(sharding, size, layers):
    """What the ranks would tell each other, and the plain values of each schema."""
    schemas, values, kinds, known, schema_of, tables = [], [], [], {}, [], []
    for rank in range(size):
        boxes = boxes_of(sharding, rank, size)
        if (pattern := tuple(map(len, boxes.values()))) not in known:  # The last ranks may have none of a weight.
            state, layouts = rank_state(sharding, rank, size, layers)
            found = capture(state, CaptureOptions("none", layouts, Patterns(None, ""), Patterns(None, ""), False), None)
            known[pattern] = len(schemas)
            schemas.append(found.entries)
            values.append(found.values)
            sharded = [item for item in found.entries if getattr(item.entry, "scope", "") == "sharded"]
            by_row = {item.boxes: item.entry.path[item.entry.path.index("weight") - 1] for item in sharded}
            kinds.append([(by_row.get(row), own) for row, own in enumerate(found.box_table)])
        schema_of.append(known[pattern])
        tables.append([boxes.get(kind, own) for kind, own in kinds[known[pattern]]])
    return WorldEntries(schemas, schema_of, tables), values


def values_of(agreed, values, own, rank):
    """Each rank has random states of its own, of their real size."""
    found = {own.indices[at]: value for at, value in values[agreed.holdings.schema_of[rank]].items()}
    for index in [index for index in found if agreed.catalog.entries[index].path == (RANDOM_STATE_KEY, "torch")]:
        found[index] = msgspec.Raw(VALUE_CODEC.dumps(torch.Generator().manual_seed(rank).get_state().numpy().tobytes()))
    return found


def receipt_of(agreed, values, rank):
    own, chance = plan.lay_out(agreed, rank), random.Random(rank)
    chunks, sizes = [], []
    for group in stream.group_ranges(stream.cut_into_chunks(own.stream.spans), data_files.FILE_SIZE):
        sizes.append(0)
        for span in group:
            stored = span.size * 5 // 6 + 1
            chunks.append(Chunk(span.size, f"{chance.getrandbits(128):032x}", len(sizes) - 1, sizes[-1], stored))
            sizes[-1] += stored
    digests = [Digest(mark.entry, mark.leader, f"{mark.entry:032x}") for mark in own.stream.digest_ranges]
    files = [DataFile("", size) for size in sizes]
    return Receipt(
        files, chunks, own.stream.boxes, own.stream.pieces, values_of(agreed, values, own, rank), digests, {}
    )


def sealed(receipt, attempt, rank):
    files = [
        DataFile(data_files.data_key(attempt, rank, "0" * 8, n), file.size) for n, file in enumerate(receipt.files)
    ]
    return seal(ReceiptHead(attempt, TOKEN, rank), msgspec.structs.replace(receipt, files=files))


def restoring(runtime, state, layouts, rank, size):
    """What `resume` does on one rank. Its `prepare` is all that comes before the first byte of a tensor is read."""
    choice = RestoreOptions(Patterns(None, ""), Patterns(None, ""), None, layouts, True, False, "raise")
    return restorer.Restorer(runtime, SimpleNamespace(rank=rank, size=size), "resume", state, choice, resuming=True)


def shared_load(runtime, folder, sharding, size):
    """Plans a load on every rank, and counts what all read from storage, with the real planner of shared loads."""
    reader = runtime.run(CheckpointReader.open(runtime.storage, folder))

    @functools.cache  # Replicas want the same.
    def wanted_for(boxes):
        ranges = runtime.run(reader.locate(requests_of(reader.catalog, dict(boxes))))
        bounds = WantedChunks(ranges).bounds_by_file()
        return bounds, sharing_plan.publish(bounds, size)

    wanted, published = zip(
        *(wanted_for(tuple(boxes_of(sharding, rank, size).items())) for rank in range(size)), strict=True
    )
    began = time.process_time()
    team_of = sharing_plan.form_teams(published)
    forming_seconds = time.process_time() - began

    read_by_rank, request_count, planning_seconds = [], 0, 0
    for rank in range(size):
        members = team_of.get(rank, [rank])
        began = time.process_time()
        fetches = sharing_plan.plan_fetches(wanted[rank], [published[each] for each in members], members.index(rank))
        planning_seconds = max(planning_seconds, time.process_time() - began)
        read_by_rank.append(sum(fetch.span.stop - fetch.span.start for fetch in fetches))
        request_count += len(fetches)

    receipts = [runtime.run(reader.receipt(rank)) for rank in range(reader.head.world_size)]
    return SimpleNamespace(
        stored_bytes=sum(file.size for receipt in receipts for file in receipt.files),
        wanted_bytes=sum(stop - start for own in wanted for bounds in own.values() for start, stop in bounds),
        read_by_rank=read_by_rank,
        request_count=request_count,
        largest_team=max(map(len, team_of.values()), default=1),
        published_bytes=sum(map(len, published)),
        seconds=forming_seconds + planning_seconds,
    )
