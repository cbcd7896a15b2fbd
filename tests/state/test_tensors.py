"""Tensors of every dtype and kind of memory, and the live objects that they are restored into."""

import copy
import types

import numpy as np
import pytest
import torch
from torch import nn

import streamckpt
from tests.support.compare import assert_same, counting
from tests.support.faults import data_reads

DTYPES = sorted({d for d in vars(torch).values() if isinstance(d, torch.dtype) and "torch.q" not in str(d)}, key=str)


def noise(dtype, *shape):
    count = int(np.prod(shape)) * dtype.itemsize
    return torch.randint(2 if dtype is torch.bool else 256, (count,), dtype=torch.uint8).view(dtype).view(shape)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_dtype_and_bit_pattern_comes_back(run):
    def make():
        return {str(dtype): [noise(dtype, 3, 50).t(), noise(dtype), noise(dtype, 2)[:0]] for dtype in DTYPES}

    state, live = make(), make()
    streamckpt.save(run, state)
    assert_same(streamckpt.load(run).state, state)
    streamckpt.load(run, live)
    assert_same(live, state)


def odd_tensors(start):
    big = counting(700, 1000, start=start)
    return {
        "transposed": big.t(),
        "strided": counting(9, 9, start=start)[1::2, ::3],
        "channels_last": counting(2, 3, 4, 5, start=start).contiguous(memory_format=torch.channels_last),
        "conjugate": torch.complex(counting(3, start=start), counting(3, start=5)).conj(),
        "parameter": nn.Parameter(counting(2, start=start)),
        "leaf": counting(2, start=start).requires_grad_(),
        "one_chunk_exactly": counting(1 << 18, start=start),
        "array": counting(400, 1000, start=start).numpy(),
        "reversed_array": np.arange(start, start + 4)[::-1],
    }


def test_views_and_arrays_are_restored_in_place(any_url):
    streamckpt.save(any_url, odd_tensors(0))
    live = odd_tensors(7)
    objects = dict(live)
    restored = streamckpt.load(any_url, live)
    assert restored.state is live and (restored.missing, restored.unexpected) == ([], [])
    assert all(live[name] is objects[name] for name in objects)
    assert_same(live, odd_tensors(0))
    detached = streamckpt.load(any_url).state
    assert_same(detached, odd_tensors(0))
    assert detached["leaf"].requires_grad and not detached["strided"].requires_grad


@pytest.mark.filterwarnings("ignore")
def test_sparse_and_quantized_tensors(run):
    sparse = torch.sparse_coo_tensor([[1, 1, 0]], [1.0, 2.0, 3.0], (4,))
    per_tensor = torch.quantize_per_tensor(counting(4), 0.5, 1, torch.qint8)
    per_channel = torch.quantize_per_channel(
        counting(2, 2), torch.tensor([0.5, 0.25]), torch.tensor([0, 1]), 0, torch.quint8
    )
    streamckpt.save(run, {"sparse": sparse, "quantized": [per_tensor, per_channel]})
    state = streamckpt.load(run).state
    assert_same([state["sparse"]._indices(), state["sparse"]._values()], [sparse._indices(), sparse._values()])
    assert all(map(torch.equal, state["quantized"], [per_tensor, per_channel]))


@pytest.mark.filterwarnings("ignore")
def test_a_part_of_a_sparse_tensor_is_refused_by_name(run):
    streamckpt.save(run, {"sparse": torch.sparse_coo_tensor([[1, 0]], [1.0, 2.0], (4,))})
    with pytest.raises(streamckpt.CheckpointError, match="parts of sparse do not make"):
        streamckpt.load(run, only="sparse.values")


def tied(init):
    torch.manual_seed(init)
    model = nn.Sequential(nn.Embedding(1000, 100), nn.Linear(100, 1000, bias=False))
    model[1].weight = model[0].weight
    return model


def test_tied_weights_are_stored_once_and_stay_tied(run):
    model = tied(0)
    assert streamckpt.save(run, {"model": model, "again": model[0].weight}).raw_bytes == model[0].weight.nbytes
    state = streamckpt.load(run).state["model"]
    assert state["0.weight"] is state["1.weight"]
    untied = nn.Sequential(nn.Embedding(1000, 100), nn.Linear(100, 1000, bias=False))
    streamckpt.load(run, {"model": untied})
    assert_same(untied.state_dict(), model.state_dict())


def test_two_saved_tensors_do_not_go_into_one(run):
    streamckpt.save(run, {"model": nn.Sequential(nn.Embedding(1000, 100), nn.Linear(100, 1000, bias=False))})
    with pytest.raises(streamckpt.StateMismatchError, match="model.1.weight and model.0.weight are one tensor"):
        streamckpt.load(run, {"model": tied(1)})


def test_plain_values_go_into_the_users_own_containers(run):
    streamckpt.save(run, {"epoch": 3, "seen": {"a": [1, 2]}, "best": counting(2), "later": None})
    seen = {"stale": 1}
    history = [9]
    seen["a"] = history
    state = {"epoch": 0, "seen": seen, "best": None, "later": counting(1)}
    streamckpt.load(run, state)
    assert_same(state, {"epoch": 3, "seen": {"a": [1, 2]}, "best": counting(2), "later": None})
    assert state["seen"] is seen and seen["a"] is history


class Tracker:
    def __init__(self, **fields):
        self.fields = fields

    def state_dict(self):
        return dict(self.fields)

    def load_state_dict(self, fields):
        self.fields = fields


def test_the_checkpoint_decides_what_an_object_gets(run):
    saved = {
        "history": counting(5),
        "rows": [counting(2), counting(3)],
        "best": counting(1 << 19),
        "now": -counting(1 << 19),
    }
    streamckpt.save(run, {"tracker": Tracker(**saved)})
    same = torch.zeros(1 << 19)
    live = Tracker(history=torch.empty(0), rows=[], best=same, now=same)
    streamckpt.load(run, {"tracker": live})
    assert_same(live.fields, saved)


class Stateful(nn.Module):
    """Its state dict holds extra state, and a copy that only its load hook can put back."""

    def __init__(self, number):
        super().__init__()
        self.extra, self.hidden = (
            {"number": number, "rows": [counting(number)] * (number > 0)},
            counting(2, start=number),
        )
        self.register_state_dict_post_hook(
            lambda _, state, prefix, __: state.update({prefix + "twice": self.hidden * 2})
        )
        self.register_load_state_dict_pre_hook(
            lambda _, state, prefix, *__: self.hidden.copy_(state.pop(prefix + "twice") / 2)
        )

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, extra):
        self.extra = extra


def test_extra_state_and_hooks(run):
    model, live = nn.Sequential(Stateful(3), nn.BatchNorm1d(2)), nn.Sequential(Stateful(0), nn.BatchNorm1d(2))
    model[1](torch.rand(4, 2))
    streamckpt.save(run, {"model": model})
    streamckpt.load(run, {"model": live})
    assert_same(live.state_dict(), model.state_dict())
    assert_same(streamckpt.load(run).state["model"], model.state_dict())


def test_a_state_dict_and_its_module_stand_in_for_each_other(tmp_path):
    model = tied(0)
    streamckpt.save(tmp_path / "dict", {"model": model.state_dict()})
    streamckpt.save(tmp_path / "module", {"model": model})
    a, b = tied(1), tied(2)
    streamckpt.load(tmp_path / "dict", {"model": a})
    streamckpt.load(tmp_path / "module", {"model": b.state_dict()})
    assert_same([a.state_dict(), b.state_dict()], [model.state_dict()] * 2)


def with_table():
    model = nn.Linear(2, 2)
    model.register_buffer("table", torch.ones(3), persistent=False)
    return model


def test_a_buffer_that_is_not_saved_is_named_and_meta_is_an_error(run):
    streamckpt.save(run, {"model": with_table()})
    with torch.device("meta"):
        model = with_table()
    with pytest.raises(streamckpt.UnsupportedValueError, match="model.weight: it is on the meta device"):
        streamckpt.load(run, {"model": model})
    model.to_empty(device="cpu").table.fill_(torch.nan)
    with pytest.warns(streamckpt.CheckpointWarning, match="model.table"):
        assert streamckpt.load(run, {"model": model}).missing == ["model.table"]
    model.table = torch.ones(3, device="meta")
    with pytest.raises(streamckpt.UnsupportedValueError, match="model.table: .* meta device"):
        streamckpt.load(run, {"model": model})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"b": torch.zeros(4)}, r"b has shape \(4,\), but \(3,\) was saved"),
        ({"b": torch.zeros(3, dtype=torch.bfloat16)}, "b is bfloat16, but float32 was saved. Pass cast=True"),
        ({"b": nn.Linear(1, 1)}, "b is a Linear, but a tensor was saved"),
        ({"c": torch.zeros(1)}, "Not in the checkpoint: c"),
        ({"object": Tracker(other=1)}, "Not in the checkpoint: object.other"),
        ({"object": 5}, "object is a int, but an object with a state_dict was saved"),
    ],
)
def test_a_mismatch_is_named_and_nothing_is_changed(run, change, message):
    streamckpt.save(run, {"a": counting(2), "count": 5, "b": counting(3), "object": Tracker(rows=counting(2))})
    state = {"a": torch.zeros(2), "count": 0} | copy.deepcopy(change)
    with pytest.raises(streamckpt.StateMismatchError, match=message):
        streamckpt.load(run, state)
    assert_same([state["a"], state["count"]], [torch.zeros(2), 0])


def test_only_the_named_entries_are_read(run):
    streamckpt.save(run, {"a": counting(1 << 20), "b": counting(1 << 19), "c": counting(1 << 20)}, compression="none")
    with data_reads() as sizes:
        streamckpt.load(run, {"b": torch.zeros(1 << 19)})
    assert sizes == [2 << 20]


def test_a_large_state_goes_into_several_files(run, monkeypatch):
    monkeypatch.setattr("streamckpt.engine.write.data_files.FILE_SIZE", 3 << 20)
    state = {"a": counting(5, 1 << 18), "b": counting(3, 1 << 18, dtype=torch.int16)}
    streamckpt.save(run, state)
    assert len(list(run.rglob("*.data"))) == 3
    assert_same(streamckpt.load(run).state, state)


def test_default_devices_and_inference_mode_do_not_get_in_the_way(run):
    state, live = {"a": counting(3)}, {"a": torch.zeros(3)}
    with streamckpt.Checkpointer(run, state) as ckpt:
        with torch.inference_mode(), torch.device("meta"):
            ckpt.save(1).wait()
            streamckpt.load(run, live)
        ckpt.save(2)
    assert_same(live, state)


def test_references_deep_inside_plain_values_are_restored_too(run):
    def make(n):
        return {"pair": ([n], {"a": [n]}), "args": types.SimpleNamespace(tokens=n, seen=counting(2, start=n))}

    streamckpt.save(run, make(5) | {"apart": [[1], [2]], "same": [[3]] * 2})
    state = make(0) | {"apart": [[]] * 2, "same": [[]] * 2}
    held = [state["pair"][0], state["pair"][1]["a"], state["args"], state["args"].seen]
    streamckpt.load(run, state)
    assert_same([held[0], held[1], held[2].tokens, held[3]], [[5], [5], 5, counting(2, start=5)])
    assert state["apart"] == [[1], [2]] and state["same"][0] is state["same"][1]


def test_an_object_that_clears_its_tensor_before_loading_gets_an_error_not_zeros(run):
    class Clears(Tracker):
        def load_state_dict(self, fields):
            self.fields["rows"].zero_().add_(fields["rows"])

    streamckpt.save(run, {"a": Clears(rows=counting(1 << 18))})
    with pytest.raises(streamckpt.StateMismatchError, match="a.rows was restored in place, and then changed"):
        streamckpt.load(run, {"a": Clears(rows=torch.zeros(1 << 18))})


def test_an_objects_scalar_takes_the_saved_dtype(run):
    streamckpt.save(run, {"a": Tracker(total=torch.tensor(0.5))})
    live = Tracker(total=torch.tensor(0))
    streamckpt.load(run, {"a": live})
    assert_same(live.fields, {"total": torch.tensor(0.5)})


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Please use quant_min")
def test_buffers_that_grow(run):
    def make():
        model = nn.Sequential(nn.Linear(3, 4))
        model.qconfig = torch.ao.quantization.get_default_qat_qconfig("fbgemm")
        model = torch.ao.quantization.prepare_qat(model)
        model.register_buffer("history", torch.empty(0))
        return model

    model, live = make(), make()
    model.history = model(torch.rand(2, 3)).detach()
    streamckpt.save(run, {"model": model})
    streamckpt.load(run, {"model": live})
    assert_same(live.state_dict(), model.state_dict())


def test_two_saved_copies_go_into_a_tied_weight_only_if_they_are_equal(run):
    tied = torch.zeros(3)
    for step, second in enumerate((counting(3), counting(3) + 1)):
        streamckpt.save(run, {"a": counting(3), "b": second}, step)
    with pytest.raises(streamckpt.StateMismatchError, match="saved as two that differ"):
        streamckpt.load(run, {"a": tied, "b": tied})
    streamckpt.load(run, {"a": tied, "b": tied}, 0)
    assert_same(tied, counting(3))
