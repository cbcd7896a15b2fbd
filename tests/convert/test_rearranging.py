"""Whatever a conversion does to rearrange tensors, an export that has only its trace does the same."""

import random

import pytest
import torch

import streamckpt
from streamckpt.api.listing import open_checkpoint
from streamckpt.base.progress import SILENT
from streamckpt.engine.host.runtime import Runtime
from streamckpt.engine.read import rearranged, whole_tensors
from streamckpt.engine.read.rearranged import RearrangedTensor, stored_bases
from streamckpt.engine.read.whole_tensors import TensorConcatenation, WholeTensor
from streamckpt.format.pretrained import Joined, Stored, View
from streamckpt.state.adapters.huggingface.tracing import ViewTracer
from tests.support.compare import counting, raw_bytes

TENSORS = {"a": counting(4, 6, 10), "b": counting(4, 6, 10, start=1000)}


def rearrange(tensors, seed):
    choose = random.Random(seed)
    first, second = tensors["a"], tensors["b"]
    for _ in range(5):
        dim = choose.randrange(first.ndim)
        before = (slice(None),) * dim
        step = choose.choice(
            [
                lambda x, y, dim=dim: torch.cat([x, y], dim=dim),
                lambda x, y, dim=dim: torch.stack([y, x], dim),
                lambda x, y, dim=dim: x.transpose(dim, -1),
                lambda x, y, dim=dim: x.chunk(2, dim)[-1].contiguous(),
                lambda x, y, dim=dim: x.reshape(x.shape[dim], -1),
                lambda x, y, before=before: x[(*before, slice(None, None, 2))],
                lambda x, y, before=before: x[(*before, [-1, 0])],
                lambda x, y: torch.cat([x, x.new_zeros(1, *x.shape[1:])]),
            ]
        )
        first, second = step(first, second), step(second, first)
    return first


def test_any_chain_of_rearrangements_gives_the_same_bytes_through_small_windows(run, monkeypatch):
    monkeypatch.setattr(rearranged, "_MAX_SPAN_BYTES", 400)
    monkeypatch.setattr(whole_tensors, "_WINDOW", 304)
    monkeypatch.setattr(whole_tensors, "_BLOCK", 112)
    streamckpt.save(run, TENSORS)

    with Runtime(run, None) as runtime:
        reader = open_checkpoint(runtime, None)
        numbers = {entry.path: number for number, entry in enumerate(reader.catalog.entries)}
        stored = {key: WholeTensor(numbers[key,], 0, (4, 6, 10), "float32") for key in TENSORS}

        async def read(view):
            tensor = RearrangedTensor(view, stored, "float32")
            stream = TensorConcatenation(reader, runtime.pool, [tensor], SILENT)
            return b"".join([bytes(block) async for block in stream.blocks()])

        for seed in range(30):
            with ViewTracer() as tracer:
                traced = rearrange({key: tracer.stand_in(Stored(key, (4, 6, 10))) for key in TENSORS}, seed)
            view = tracer.view_of(traced)
            expected = rearrange(TENSORS, seed)
            assert {base.key for base in stored_bases(view)} <= TENSORS.keys()
            assert view.shape == expected.shape
            assert runtime.run(read(view)) == raw_bytes(expected), seed


WHOLE = View(Stored("a", (2, 3)), 0, (2, 3), (3, 1))


@pytest.mark.parametrize(
    "view",
    [
        View(WHOLE.base, 1, (2, 3), (3, 1)),
        View(WHOLE.base, 0, (2, 3), (4, 1)),
        View(WHOLE.base, 0, (2, 3), (1,)),
        View(Joined(2, (WHOLE,)), 0, (1,), (1,)),
        View(Joined(0, (WHOLE, View(WHOLE.base, 0, (3, 2), (2, 1)))), 0, (1,), (1,)),
    ],
)
def test_a_stored_view_that_makes_no_sense_counts_as_damage(view):
    with pytest.raises(streamckpt.CorruptCheckpointError):
        list(stored_bases(view))
