import collections
import itertools
import json
import os
import pathlib

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn

import streamckpt
from bench.peak import peak_growth
from streamckpt import Checkpointer, Layout
from tests.state.test_values import PLAIN
from tests.support import models
from tests.support.compare import assert_same, assert_same_items, counting, files_of
from tests.support.faults import flip, killed_at
from tests.support.ranks import Died, on_ranks, passes_on_ranks

FORMATS = ["safetensors", "torch", "streamckpt"]


def read_folder(folder):
    """With the safetensors package, and through the index as transformers goes."""
    if (folder / "model.safetensors").exists():
        return safetensors.torch.load_file(folder / "model.safetensors")
    where = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    return {name: safetensors.torch.load_file(folder / file)[name] for name, file in where.items()}


def _trains(run):
    state = models.build("fsdp2_tp")
    with Checkpointer(run, state) as ckpt:
        for _ in ckpt.steps(2):
            models.train(state)
    return models.contents(state)


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    run = tmp_path_factory.mktemp("sharded")
    expected = passes_on_ranks(4, _trains, run)[0]
    before = files_of(run)
    yield run, expected
    assert files_of(run) == before


def test_safetensors_holds_the_weights_with_ties_once(sharded, tmp_path):
    run, expected = sharded
    streamckpt.merge(run, tmp_path)
    assert os.listdir(tmp_path) == ["model.safetensors"]
    assert "head.weight" not in read_folder(tmp_path)
    safetensors.torch.load_model(model := models.Net(), tmp_path / "model.safetensors")
    assert_same_items(model.state_dict(), {name: expected[name] for name in model.state_dict()})


def test_the_torch_format_goes_into_a_plain_model_and_optimizer(sharded, tmp_path):
    run, expected = sharded
    streamckpt.merge(run, f"{tmp_path}/new/", format="torch")
    plain, whole = models.build(init=5), torch.load(tmp_path / "new/state.pt", weights_only=True)
    for name, value in plain.items():
        value.load_state_dict(whole[name])
    assert_same(models.contents(plain), expected)


def test_the_streamckpt_format_is_one_rank_that_resumes(sharded, disk_or_s3):
    run, expected = sharded
    streamckpt.merge(run, disk_or_s3, format="streamckpt")
    merged = streamckpt.verify(disk_or_s3)
    assert (merged.step, merged.world_size) == (2, 1)
    with Checkpointer(disk_or_s3, plain := models.build(init=5)) as ckpt:
        assert ckpt.resume() == 2
    assert_same(models.contents(plain), expected)


def read_weights(out, format):
    if format == "safetensors":
        return read_folder(out)
    return (torch.load(out) if format == "torch" else streamckpt.load(out).state)["model"]


@pytest.mark.parametrize("format", FORMATS)
def test_dtype_only_and_rename(run, tmp_path, format):
    model = nn.ModuleDict({"norm": nn.BatchNorm1d(3), "fc": nn.Linear(3, 700_000), "other": nn.Linear(1, 1)})
    model.norm.num_batches_tracked += 257
    optimizer = torch.optim.Adam(model.norm.parameters())
    optimizer.state[model.norm.bias].update(step=torch.tensor(257.0), exp_avg=torch.ones(3))
    streamckpt.save(run, {"model": model, "optim": optimizer})
    options = {"dtype": "bf16", "only": ["model.norm", "model.head", "optim"], "rename": {"model.fc": "model.head"}}
    streamckpt.merge(run, tmp_path / "out", format=format, **options)
    expected = nn.ModuleDict({"norm": model.norm, "head": model.fc}).bfloat16().state_dict()
    assert_same_items(read_weights(tmp_path / "out", format), expected)
    if format != "safetensors":
        whole = torch.load(tmp_path / "out") if format == "torch" else streamckpt.load(tmp_path / "out").state
        assert_same(whole["optim"]["state"], {1: {"step": torch.tensor(257.0), "exp_avg": torch.ones(3).bfloat16()}})


def sized(*kilobytes):
    return nn.ParameterList(counting(250 * size, start=size) for size in kilobytes)


def test_files_keep_under_the_limit_and_a_larger_tensor_is_alone(run, tmp_path):
    model, out = sized(4, 4, 2, 30, 1, 1), tmp_path / "out"
    streamckpt.save(run, {"model": model})
    streamckpt.merge(run, out, max_shard_size="10kB")
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert index["metadata"] == {"total_size": 42_000}
    assert list(index["weight_map"].values()) == [f"model-0000{n}-of-00004.safetensors" for n in (1, 1, 2, 3, 4, 4)]
    assert [path.stat().st_size <= 10_000 for path in sorted(out.glob("model-*"))] == [True, True, False, True]
    assert_same_items(read_folder(out), model.state_dict())
    (out / "notes.txt").touch()
    streamckpt.merge(run, out, overwrite=True)
    assert sorted(os.listdir(out)) == ["model.safetensors", "notes.txt"]


def test_every_dtype_that_safetensors_has(run, tmp_path):
    dtypes = "bool uint8 int8 int16 uint16 int32 uint32 int64 uint64 "
    dtypes += "float8_e4m3fn float8_e5m2 float16 bfloat16 float64 complex64"
    state = {name: counting(3, dtype=getattr(torch, name)) for name in dtypes.split()} | {
        "none": counting(0),
        "one": counting(),
    }
    streamckpt.save(run, state | {"wide": counting(1, dtype=torch.complex128)})
    with pytest.raises(streamckpt.UnsupportedValueError, match="wide is complex128"):
        streamckpt.merge(run, tmp_path / "a.safetensors")
    streamckpt.merge(run, tmp_path / "a.safetensors", only=list(state))
    assert_same_items(safetensors.torch.load_file(tmp_path / "a.safetensors"), state)


def test_with_several_modules_the_error_lists_them(run, tmp_path):
    state = {"generator": nn.Linear(1, 2), "critics": [nn.Linear(2, 1)]}
    streamckpt.save(run, state)
    with pytest.raises(
        streamckpt.UsageError, match="several modules: generator, critics.0.\nChoose one, as with only='generator'"
    ):
        streamckpt.merge(run, tmp_path / "out")
    streamckpt.merge(run, tmp_path / "out", only="critics.0")
    assert_same_items(read_folder(tmp_path / "out"), state["critics"][0].state_dict())


def test_values_that_torch_refuses_take_their_nearest_form(run, tmp_path):
    near = {"a": np.float32(1.5), "b": pathlib.Path("x"), "c": collections.deque([1]), "d": np.arange(2)}
    near |= {"e": collections.defaultdict(list, {frozenset([1]): np.array(["s"])}), "f": np.longdouble(2)}
    streamckpt.save(run, {"all": PLAIN, "near": near, "generators": [torch.Generator(), np.random.default_rng()]})
    streamckpt.merge(run, tmp_path / "out.pt", format="torch")
    found = torch.load(tmp_path / "out.pt", weights_only=True)
    assert list(found["all"]) == list(PLAIN)
    assert_same(found["near"], {"a": 1.5, "b": "x", "c": [1], "d": torch.arange(2), "e": {(1,): ["s"]}, "f": 2.0})


def test_the_streamckpt_format_keeps_every_value(run, tmp_path):
    with Checkpointer(run, {"all": PLAIN}) as ckpt:
        for _ in ckpt.batches("abc", 2):
            ckpt.report({"loss": 0.5})
    streamckpt.merge(run, tmp_path / "out", format="streamckpt")
    assert streamckpt.verify(tmp_path / "out").metrics == {"loss": 0.5}
    with Checkpointer(tmp_path / "out", state := {"all": None}) as ckpt:
        assert list(ckpt.batches("abc", 3)) == [(2, "c")]
    assert_same(state["all"], PLAIN)


def _differing(run):
    model = nn.BatchNorm1d(2)
    model.running_mean += 1 + dist.get_rank()
    streamckpt.save(run, {"model": model, "own": {f"key{dist.get_rank()}": 1}})


@pytest.mark.parametrize("format", FORMATS)
def test_values_that_differ_by_rank_are_rank_0s_with_a_warning(run, tmp_path, format):
    passes_on_ranks(2, _differing, run)
    with pytest.warns(streamckpt.CheckpointWarning, match="model.running_mean"):
        streamckpt.merge(run, tmp_path / "out", format=format)
    assert_same(read_weights(tmp_path / "out", format)["running_mean"], torch.ones(2))
    if format == "streamckpt":
        assert streamckpt.load(tmp_path / "out").state["own"] == {"key0": 1}


@pytest.mark.parametrize("format", FORMATS)
def test_an_existing_output_needs_overwrite_and_the_source_is_no_output(run, tmp_path, format):
    for step in (1, 2):
        streamckpt.save(run, {"model": sized(step)}, step)
    streamckpt.merge(run, out := tmp_path / "out", format=format)
    before = files_of(tmp_path)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        streamckpt.merge(run, out, 1, format=format)
    for inside in ["step-00000002/x", *[""] * (format == "streamckpt")]:
        with pytest.raises(streamckpt.UsageError, match="would change the checkpoint itself"):
            streamckpt.merge(run, run / inside, format=format, overwrite=True)
    assert files_of(tmp_path) == before
    streamckpt.merge(run, out, 1, format=format, overwrite=True)
    assert_same_items(read_weights(out, format), sized(1).state_dict())


def _killed_at(call, run, out, format):
    with killed_at(call, lambda kind: kind != "read"):
        streamckpt.merge(run, out, format=format, max_shard_size=6000, overwrite=True)


@pytest.mark.parametrize("format", FORMATS)
def test_an_interrupted_merge_is_the_old_output_or_the_new_or_none(run, tmp_path, format):
    old, new = sized(4, 4), sized(5, 5)
    streamckpt.save(run, {"model": old}, 1)
    streamckpt.save(run, {"model": new}, 2)
    for call in itertools.count():
        streamckpt.merge(run, out := tmp_path / str(call), 1, format=format, max_shard_size=6000)
        died = isinstance(on_ranks(0, _killed_at, call, run, out, format)[0], Died)
        if format != "safetensors" or (out / "model.safetensors.index.json").exists() or not died:
            found = read_weights(out, format)
            assert_same_items(found, (old if died and len(found["0"]) == 1000 else new).state_dict())
        if not died:
            break
    assert call > 1


@pytest.mark.parametrize("format", FORMATS)
def test_a_damaged_source_leaves_no_output(run, tmp_path, format):
    streamckpt.save(run, {"model": sized(4)})
    flip(next(run.rglob("*.data")), 1000)
    with pytest.raises(streamckpt.CorruptCheckpointError):
        streamckpt.merge(run, tmp_path / "out", format=format)
    assert [name for name in files_of(tmp_path) if name.startswith("out") and "jobs" not in name] == []


@pytest.mark.parametrize("format", FORMATS)
def test_from_s3_to_s3_and_back(s3_run, tmp_path, format):
    import s3fs

    model = nn.Linear(3000, 2000)
    streamckpt.save(s3_run, {"model": model})
    streamckpt.merge(s3_run, f"{s3_run}-out", format=format)
    s3fs.S3FileSystem(skip_instance_cache=True).get(f"{s3_run}-out", str(tmp_path / "out"), recursive=format != "torch")
    assert_same_items(read_weights(tmp_path / "out", format), model.state_dict())


@pytest.mark.parametrize(
    "options", [{"format": "onnx"}, {"dtype": "int8"}, {"max_shard_size": "big"}, {"rename": ["a"]}], ids=str
)
def test_a_bad_option_is_named(run, tmp_path, options):
    with pytest.raises(streamckpt.UsageError, match=next(iter(options))):
        streamckpt.merge(run, tmp_path / "out", **options)


def _columns(run):
    rank = dist.get_rank()
    local = torch.arange(8192, dtype=torch.int32)[:, None] * 16384 + torch.arange(8192, dtype=torch.int32) + 8192 * rank
    streamckpt.save(run, {"wide": local}, layouts={"wide": Layout((8192, 16384)).split(1, rank, 2)})


def _peak(run, out, format):
    with peak_growth(peaks := {}, "merge"):
        streamckpt.merge(run, out, format=format)
    return peaks["merge"]


@pytest.mark.slow
def test_a_merge_needs_a_window_and_not_the_tensor(run, tmp_path):
    passes_on_ranks(2, _columns, run)
    assert passes_on_ranks(0, _peak, run, tmp_path / "one", "streamckpt")[0] < 256 << 20  # Half of the one tensor.
    assert passes_on_ranks(0, _peak, tmp_path / "one", tmp_path / "out", "safetensors")[0] < 256 << 20
    assert torch.equal(read_folder(tmp_path / "out")["wide"].view(-1), torch.arange(1 << 27, dtype=torch.int32))


@pytest.mark.filterwarnings("ignore:.*quantiz")
def test_a_cast_leaves_the_scales_of_a_quantized_tensor_alone(tmp_path):
    scales, points = torch.tensor([0.123456789, 0.3]).double(), torch.tensor([0, 1])
    quantized = torch.quantize_per_channel(counting(2, 3), scales, points, 0, torch.qint8)
    streamckpt.save(tmp_path / "run", {"weight": quantized})
    streamckpt.merge(tmp_path / "run", tmp_path / "out", format="streamckpt", dtype="bfloat16")
    assert_same(streamckpt.load(tmp_path / "out").state["weight"].dequantize(), quantized.dequantize())


def test_a_model_does_not_join_an_earlier_adapter(tmp_path):
    streamckpt.save(tmp_path / "run", {"model": nn.Linear(2, 2)})
    (out := tmp_path / "out").mkdir()
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        (out / name).write_text("{}")
    with pytest.raises(streamckpt.CheckpointExistsError, match="adapter_model"):
        streamckpt.merge(tmp_path / "run", out)
    streamckpt.merge(tmp_path / "run", out, overwrite=True)
    assert os.listdir(out) == ["model.safetensors"]
