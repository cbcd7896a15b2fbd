"""Restored bytes reach exactly their places in live memory, with the C kernel and without it."""

import gc
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import streamckpt
from streamckpt import Layout
from streamckpt.engine.read import delivery
from streamckpt.format.boxes import Box, runs_in_both
from tests.support.chunks import KERNELS, normal, using

SHAPE = (5, 300, 700)  # Its chunks end in the middle of rows.


@given(st.lists(st.tuples(st.integers(1, 3), *[st.integers(0, 1)] * 2), max_size=4))
def test_runs_name_the_same_elements_as_slicing_does(dimensions):
    size = tuple(length for length, _, _ in dimensions)
    origin = (0,) * len(size)
    box = Box(origin, size)
    outers = [Box(origin, tuple(each[0] + each[side] for each in dimensions)) for side in (1, 2)]

    runs = runs_in_both(box, *outers)

    if runs is None:
        assert sum(length > 1 for length in size) > 1
        return
    for outer, step in zip(outers, runs.steps, strict=True):
        expected = np.arange(outer.volume).reshape(outer.size)[box.slices_in(outer)]
        found = step * np.arange(runs.number)[:, None] + np.arange(runs.length)
        assert found.ravel().tolist() == expected.ravel().tolist()


@pytest.mark.parametrize("kernel_name", KERNELS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_any_box_is_filled_and_the_memory_around_it_is_not(run, kernel_name, dtype):
    whole = normal(np.prod(SHAPE)).view(SHAPE).to(dtype)
    with using(next(iter(KERNELS))):
        streamckpt.save(run, {"t": whole})

    for cuts in [[], [(0, 1, 3)], [(1, 7, 200)], [(2, 3, 1)], [(0, 2, 3), (2, 100, 333)], [(1, 5, 9), (2, 1, 600)]]:
        layout = Layout(SHAPE)
        expected = whole
        for cut in cuts:
            layout = layout.narrow(*cut)
            expected = expected.narrow(*cut)
        memory = torch.zeros(expected.numel() + 2, dtype=dtype)
        live = memory[1:-1].view(expected.shape)

        with using(kernel_name):
            streamckpt.load(run, {"t": live}, layouts={"t": layout})

        assert torch.equal(live, expected)
        assert memory[0] == memory[-1] == 0


@pytest.mark.skipif(len(KERNELS) == 1, reason="needs the C kernel")
def test_rows_and_columns_of_plain_tensors_take_no_call_for_each(run, monkeypatch):
    whole = normal(1 << 20).view(1024, 1024)
    streamckpt.save(run, {"columns": whole, "small": [row.clone() for row in whole[:50]]})
    state = {"columns": torch.zeros(1024, 100), "small": [torch.zeros(1024) for _ in range(50)]}
    monkeypatch.setattr(delivery, "boxes_in_chunk", None)

    streamckpt.load(run, state, layouts={"columns": Layout(whole.shape).narrow(1, 9, 100)})

    assert torch.equal(state["columns"], whole[:, 9:109])
    assert torch.equal(torch.stack(state["small"]), whole[:50])


class Meddler:
    """Its `state_dict` changes a tensor that the restore has bound already."""

    def __init__(self, change):
        self.change = change

    def state_dict(self):
        self.change()
        return {"n": 1}

    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensor: tensor.set_(torch.zeros(10)), "shape or dtype changed"),
        (lambda tensor: setattr(tensor, "data", tensor.half()), "shape or dtype changed"),
        (lambda tensor: tensor.untyped_storage().resize_(0), "storage has been freed"),
    ],
)
def test_a_tensor_that_shrinks_during_a_restore_is_named_and_not_overrun(run, change, message):
    streamckpt.save(run, {"a": torch.ones(1 << 20), "b": {"n": 3}})
    live = torch.zeros(1 << 20)

    with pytest.raises(streamckpt.LayoutError, match=f"a: its {message}"):
        streamckpt.load(run, {"a": live, "b": Meddler(lambda: change(live))})


def test_a_tensor_without_memory_is_an_error_and_no_crash(run):
    streamckpt.save(run, {"t": normal(5000)})

    with pytest.raises(streamckpt.CheckpointError):
        streamckpt.load(run, {"t": torch._efficientzerotensor(5000)})


def test_a_model_that_keeps_the_error_of_its_load_can_still_be_freed(run):
    streamckpt.save(run, {"m": nn.Linear(300, 300), "x": torch.ones(3)})
    model = nn.Linear(300, 300)
    model.weight.owner = model
    try:
        streamckpt.load(run, {"m": model, "x": torch.ones(9)})
    except streamckpt.StateMismatchError as error:
        model.last_error = error
    assert model.last_error
    reference = weakref.ref(model)

    del model
    gc.collect()

    assert reference() is None


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_module_comes_back(run):
    saved, live = (torch.jit.script(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))) for _ in range(2))
    with streamckpt.Checkpointer(run, {"m": saved}) as ckpt:
        for step in range(3):
            saved(torch.randn(3, 4))
            ckpt.save(step)

    streamckpt.load(run, {"m": live})

    torch.testing.assert_close(live.state_dict(), saved.state_dict(), rtol=0, atol=0)


# Each makes a view of 12 numbers in which several elements are the same memory.
SELF_OVERLAPPING = {
    "rows": lambda base: base[:4].expand(3, 4),
    "columns": lambda base: base[:3, None].expand(3, 4),
    "one element": lambda base: base[0].expand(3, 4),
    "windows": lambda base: base.unfold(0, 4, 2),
    "expanded windows": lambda base: base.unfold(0, 4, 1).expand(2, 9, 4),
}


def _module_with(buffer):
    module = nn.Module()
    module.register_buffer("table", buffer)
    return module


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex128])
@pytest.mark.parametrize("holder", [_module_with, lambda view: {"table": view}], ids=["module", "dict"])
@pytest.mark.parametrize("kind", SELF_OVERLAPPING)
def test_a_view_that_overlaps_itself_comes_back(run, kind, holder, dtype):
    base = torch.arange(12.0).to(dtype)
    base[1] = float("nan")
    saved = SELF_OVERLAPPING[kind](base)
    live = SELF_OVERLAPPING[kind](torch.full_like(base, -1))
    streamckpt.save(run, {"model": holder(saved)})

    streamckpt.load(run, {"model": holder(live)})

    torch.testing.assert_close(live, saved, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("kind", SELF_OVERLAPPING)
def test_values_that_such_a_view_cannot_hold_are_refused(run, kind):
    live = SELF_OVERLAPPING[kind](torch.zeros(12))
    saved = torch.arange(1.0, live.numel() + 1).reshape(live.shape)
    streamckpt.save(run, {"model": _module_with(saved)})

    with pytest.raises(streamckpt.StateMismatchError, match=r"model.table is a view .* differ.\n.* clone\(\)"):
        streamckpt.load(run, {"model": _module_with(live)})

    clone = live.clone()
    streamckpt.load(run, {"model": _module_with(clone)})
    assert torch.equal(clone, saved)


def test_boxes_that_share_memory_with_each_other_are_checked_too(run):
    streamckpt.save(run, {"x": torch.arange(8.0).view(4, 2)})
    rows_0_and_2 = Layout((4, 2)).split(0, 0, 2, stride=2)

    with pytest.raises(streamckpt.StateMismatchError, match="x is a view whose elements share memory"):
        streamckpt.load(run, {"x": torch.zeros(2).expand(2, 2)}, layouts={"x": rows_0_and_2})


def test_an_overlapping_array_that_torch_cannot_wrap_is_checked_too(run):
    def backward_windows(base):
        return np.lib.stride_tricks.sliding_window_view(base, 2, writeable=True)[::-1]

    streamckpt.save(run, {"fits": backward_windows(np.arange(5.0)), "differs": np.arange(8.0).reshape(4, 2)})

    base = np.zeros(5)
    streamckpt.load(run, {"fits": backward_windows(base)})
    assert base.tolist() == [0, 1, 2, 3, 4]
    with pytest.raises(streamckpt.StateMismatchError, match="differs is a view whose elements share memory"):
        streamckpt.load(run, {"differs": backward_windows(base)})


def test_an_optimizers_overlapping_tensor_is_replaced(run):
    def state_with(history):
        model = nn.Linear(7, 1, bias=False)
        optimizer = torch.optim.SGD(model.parameters())
        optimizer.state[model.weight]["history"] = history
        return {"model": model, "optim": optimizer}

    saved = torch.arange(8.0).view(4, 2)
    streamckpt.save(run, state_with(saved))
    live = state_with(torch.zeros(5).unfold(0, 2, 1))

    streamckpt.load(run, live)

    assert torch.equal(live["optim"].state[live["model"].weight]["history"], saved)


@pytest.mark.parametrize("kernel_name", KERNELS)
def test_large_tensors_of_any_alignment_are_staged_whole(run, kernel_name):
    noise = torch.randint(256, (3 << 20,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    state = {f"from {start}": noise[start : start + (1 << 20) + 3 * start] for start in (0, 1, 33, 63)}
    state["transposed"] = noise.view(torch.int32).view(768, 1024).T

    with using(kernel_name):
        streamckpt.save(run, state)

    torch.testing.assert_close(streamckpt.load(run).state, state, rtol=0, atol=0)
