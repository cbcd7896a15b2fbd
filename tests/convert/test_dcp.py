"""The way out: an export that torch.distributed.checkpoint loads, against the one that it writes itself."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import streamckpt
from streamckpt.convert.exporters import dcp as exporter
from tests.support.compare import assert_same, assert_same_items, counting, files_of, full
from tests.support.ranks import passes_on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def build(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(7, 7), nn.LayerNorm(7), nn.Linear(7, 7), nn.Linear(7, 1))
    model[2].weight = model[0].weight
    model[1].bias.requires_grad_(False)
    model.register_buffer("count", torch.tensor(seed))
    if dist.is_initialized():
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    groups = [[p for p in model.parameters() if p.requires_grad and p.ndim == ndim] for ndim in (2, 1)]
    optimizer = torch.optim.AdamW([{"params": groups[0]}, {"params": groups[1], "lr": 0.1 + seed}])
    return {"model": model, "optim": optimizer, "sched": torch.optim.lr_scheduler.StepLR(optimizer, 1 + seed)}


def trained():
    state = build(0)
    for _ in range(2):
        state["model"](counting(3, 7)).sum().backward()
        state["optim"].step()
        state["sched"].step()
    return state


def as_dcp_has_it(state):
    model, optim = get_state_dict(state["model"], state["optim"])
    return {"model": model, "optim": optim, "sched": state["sched"]}


def contents(state):
    optimizer = state["optim"]
    return [
        {key: full(tensor) for key, tensor in state["model"].state_dict().items()},
        [{key: full(each) for key, each in optimizer.state[p].items()} for p in state["model"].parameters()],
        [dict(sorted((group | {"params": None}).items())) for group in optimizer.param_groups],
        state["sched"].state_dict(),
    ]


def _saves(run):
    state = trained()
    streamckpt.save(run, state)
    return contents(state)


def _loads_with_dcp(folder):
    state = build(1)
    loaded = as_dcp_has_it(state)
    dcp.load(loaded, checkpoint_id=folder)
    set_state_dict(state["model"], state["optim"], model_state_dict=loaded["model"], optim_state_dict=loaded["optim"])
    return contents(state)


def read_whole(folder):
    dcp_to_torch_save(folder, folder.with_suffix(".pt"))
    return torch.load(folder.with_suffix(".pt"), weights_only=False)


@pytest.mark.slow
def test_dcp_reshards_a_model_with_its_optimizer(run, tmp_path):
    saved = passes_on_ranks(2, _saves, run)[0]
    streamckpt.merge(run, tmp_path / "out", format="dcp")
    assert_same(passes_on_ranks(3, _loads_with_dcp, tmp_path / "out")[0], saved)
    assert_same(_loads_with_dcp(tmp_path / "out"), saved)


def test_it_has_the_entries_that_dcp_saves_and_loads_as_they_do(run, tmp_path):
    state = trained()
    streamckpt.save(run, state)
    dcp.save(as_dcp_has_it(state), checkpoint_id=tmp_path / "own")
    streamckpt.merge(run, tmp_path / "out", format="dcp", max_shard_size=300)
    found, expected = (dcp.FileSystemReader(tmp_path / name).read_metadata() for name in ("out", "own"))
    assert found.state_dict_metadata == expected.state_dict_metadata
    assert found.planner_data == expected.planner_data
    assert_same(_loads_with_dcp(tmp_path / "out"), _loads_with_dcp(tmp_path / "own"))


def test_named_parameters_and_an_optimizer_that_has_not_stepped(run, tmp_path):
    def named(lr):
        model = nn.Linear(2, 2)
        return {"model": model, "optim": torch.optim.AdamW(model.named_parameters(), lr)}

    state = named(0.5)
    streamckpt.save(run, state, 0)
    state["model"](counting(2)).sum().backward()
    state["optim"].step()
    streamckpt.save(run, state, 1)
    streamckpt.merge(run, tmp_path / "stepped", format="dcp")
    with pytest.warns(streamckpt.CheckpointWarning, match="no state for model.weight.*allow_partial_load"):
        streamckpt.merge(run, tmp_path / "new", 0, format="dcp")

    for folder, planner in [("new", dcp.DefaultLoadPlanner(allow_partial_load=True)), ("stepped", None)]:
        loaded = {"optim": get_state_dict(*named(0.1).values())[1]}
        dcp.load(loaded, checkpoint_id=tmp_path / folder, planner=planner)
        assert loaded["optim"]["param_groups"][0]["lr"] == 0.5
    assert_same(loaded["optim"], get_state_dict(*state.values())[1])


def test_any_value_comes_back_as_from_dcps_own_folder(run, tmp_path):
    state = {
        "scalar": torch.tensor(3.0),
        "empty": torch.empty(0, 3),
        "flags": counting(5).bool(),
        "pair": (counting(2), "text"),
        "rows": [counting(2, dtype=torch.bfloat16), {"inner": counting(1, dtype=torch.complex64)}],
        "array": np.arange(3),
        "numbers": [1, 2],
    }
    streamckpt.save(run, state)
    dcp.save(state, checkpoint_id=tmp_path / "own")
    streamckpt.merge(run, tmp_path / "out", format="dcp")
    assert_same_items(read_whole(tmp_path / "out"), read_whole(tmp_path / "own"))


def test_a_large_tensor_is_cut_into_records_and_can_be_chosen_renamed_and_cast(run, tmp_path, monkeypatch):
    monkeypatch.setattr(exporter, "_RECORD_BYTES", 40)
    tensors = {"long": counting(50), "tall": counting(9, 3), "wide": counting(2, 3, 30)}
    streamckpt.save(run, {"old": tensors, "other": counting(1)})
    streamckpt.merge(run, tmp_path / "out", format="dcp", rename={"old": "new"}, only="new", dtype="float16")
    metadata = dcp.FileSystemReader(tmp_path / "out").read_metadata().state_dict_metadata
    assert all(len(tensor.chunks) > 1 for tensor in metadata.values())
    assert_same(read_whole(tmp_path / "out"), {"new": {key: tensor.half() for key, tensor in tensors.items()}})


def test_an_earlier_folder_is_replaced_only_on_request(run, tmp_path):
    out = tmp_path / "out"
    streamckpt.save(run, {"a": counting(9), "b": counting(9)})
    streamckpt.merge(run, out, format="dcp", max_shard_size=1)
    earlier = files_of(out)
    with pytest.raises(streamckpt.CheckpointExistsError):
        streamckpt.merge(run, out, format="dcp")
    assert files_of(out) == earlier
    streamckpt.merge(run, out, format="dcp", only="b", overwrite=True)
    assert len(files_of(out)) < len(earlier)
    assert_same(read_whole(out), {"b": counting(9)})


@pytest.mark.parametrize("format", ["safetensors", "huggingface", "dcp"])
@pytest.mark.parametrize("name", ["pytorch_model.bin", "m.ckpt", "m.PT", "m.gguf"])
def test_no_folder_is_made_under_a_files_name(format, name, run, tmp_path):
    streamckpt.save(run, {"model": nn.Linear(1, 1)})
    with pytest.raises(streamckpt.UsageError, match="ending in /"):
        streamckpt.merge(run, tmp_path / name, format=format)
    assert not (tmp_path / name).exists()
    streamckpt.merge(run, f"{tmp_path / name}/", format="dcp")
    assert read_whole(tmp_path / name)["model"].keys() == {"weight", "bias"}
