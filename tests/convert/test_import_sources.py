"""`streamckpt import` from any URL, of pickles with more than tensors, and of files that are only a part."""

import argparse
import pathlib
import tracemalloc
import zipfile

import fsspec
import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import streamckpt
from streamckpt.convert.importers import stream
from tests.storage.test_http_backend import web_server
from tests.support import models
from tests.support.compare import assert_same, assert_same_items, counting
from tests.support.runs import steps

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def _plain_values():
    return {
        "args": argparse.Namespace(lr=np.float32(0.1), out=pathlib.Path("runs/a"), mask=counting(2), sizes=(1, 2)),
        "best": np.float64(0.25),
        "by_class": {np.int64(3): np.bool_(True)},
        "history": np.asfortranarray(np.arange(6, dtype=np.int16).reshape(2, 3)).copy(),
        "nothing": np.zeros((0, 2), np.float32),
        "random": np.random.RandomState(1).get_state(),
    }


def _write_sources(folder):
    """Returns what each source holds, by its name."""
    folder.mkdir()
    weights = dict(models.Net().state_dict())
    matrix = counting(4, 6)
    views = {"whole": matrix, "turned": matrix.t(), "columns": matrix[1:, 2:4], "none": matrix[:0]}
    dense = {"model": weights, **views, "learned": torch.nn.Parameter(counting(3)), **_plain_values()}
    torch.save(dense, folder / "dense.pt")
    torch.save(dense, folder / "legacy.pt", _use_new_zipfile_serialization=False)
    with zipfile.ZipFile(folder / "dense.pt") as first, zipfile.ZipFile(folder / "rezipped.pt", "w") as second:
        for name in first.namelist():
            second.writestr(name, first.read(name))
    torch.save({"sparse": matrix.to_sparse()}, folder / "sparse.pt")
    dcp.save({"model": weights}, checkpoint_id=folder / "dcp")
    (folder / "hub").mkdir()
    safetensors.torch.save_model(_with_weights(weights), folder / "hub/model.safetensors")
    expected = dict.fromkeys(["dense.pt", "legacy.pt", "rezipped.pt"], dense)
    return expected | {name: {"model": weights} for name in ("dcp", "hub", "hub/model.safetensors")}


def _with_weights(weights):
    model = models.Net()
    model.load_state_dict(weights)
    return model


@pytest.fixture(params=["disk", "memory", "http", pytest.param("s3", marks=pytest.mark.slow)])
def publish(request, tmp_path):
    """Gives the URL at which the folder `tmp_path / "run"` can be read."""
    folder = tmp_path / "run"
    if request.param == "http":
        with web_server(tmp_path) as url:
            yield lambda: url
        return
    url = {"disk": str(folder), "memory": f"memory://{folder}"}.get(request.param) or request.getfixturevalue("s3_run")

    def upload():
        if request.param != "disk":
            fsspec.filesystem(request.param, skip_instance_cache=True).put(str(folder), url, recursive=True)
        return url

    yield upload


def test_each_kind_of_source_at_any_url(tmp_path, call, publish):
    expected_by_name = _write_sources(tmp_path / "run")
    url = publish()
    for number, (name, expected) in enumerate(expected_by_name.items()):
        result = call("import", f"{url}/{name}", tmp_path / str(number))
        assert result.code == 0, result.err
        state = dict(streamckpt.load(tmp_path / str(number)).state)
        expected = dict(expected)
        weights = state.pop("model")
        assert_same_items(dict(weights), expected.pop("model"))
        assert name == "dcp" or weights["head.weight"].data_ptr() == weights["embed.weight"].data_ptr()
        if "args" in expected:
            assert_same(vars(state.pop("args")), vars(expected.pop("args")))
        assert_same_items(state, expected)

    assert call("import", f"{url}/sparse.pt", tmp_path / "sparse").code == 0
    assert_same(streamckpt.load(tmp_path / "sparse").state["sparse"].to_dense(), counting(4, 6))
    assert "is not a file" in call("import", f"{url}/missing", tmp_path / "none").err


@pytest.mark.parametrize("save", [torch.save, safetensors.torch.save_file], ids=["torch", "safetensors"])
def test_a_remote_tensor_is_read_through_a_window(tmp_path, run, call, monkeypatch, save):
    monkeypatch.setattr(stream, "_WINDOW_BYTES", 1 << 20)
    weights = {"a.weight": torch.zeros(32 << 20)}
    save(weights, tmp_path / "large")
    fs = fsspec.filesystem("memory")
    fs.put(str(tmp_path / "large"), str(tmp_path / "large"))
    sizes = []
    real_cat = type(fs).cat_file

    def cat_and_note(*arguments, **keywords):
        data = real_cat(*arguments, **keywords)
        sizes.append(len(data))
        return data

    monkeypatch.setattr(type(fs), "cat_file", cat_and_note)
    tracemalloc.start()
    try:
        assert call("import", f"memory://{tmp_path}/large", run).code == 0
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        fs.rm(str(tmp_path / "large"))
    assert max(sizes) <= 1 << 20
    assert sum(sizes) < 129 << 20
    assert peak < 64 << 20
    assert_same(dict(streamckpt.load(run).state["model"]), weights)


def test_the_credentials_of_a_source_are_never_shown(tmp_path, call):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/bad.pt").write_text("hello")
    with web_server(tmp_path) as url, web_server(tmp_path, otherwise=403) as refusing:
        for base in (url, refusing):
            for name in ("bad.pt", "missing", "bad.pt?signature=hunter22"):
                result = call("import", f"{base.replace('://', '://me:hunter22@')}/{name}", tmp_path / "out", "--json")
                assert result.code != 0
                assert "127.0.0.1" in result.err
                assert "hunter22" not in result.out + result.err


@pytest.mark.slow
def test_the_source_has_options_of_its_own(tmp_path, s3_server, s3_run, run, call, monkeypatch):
    torch.save({"a": counting(3)}, tmp_path / "a.pt")
    fsspec.filesystem("s3", skip_instance_cache=True).put(str(tmp_path / "a.pt"), f"{s3_run}/a.pt")
    options = ["-o", "no_such_option=1", "--source-option", f"endpoint_url={s3_server.endpoint}"]
    assert call("import", f"{s3_run}/a.pt", run, *options[:2]).code != 0
    assert call("import", f"{s3_run}/a.pt", run, *options).code == 0


def test_an_array_of_objects_is_refused(tmp_path, run, call):
    torch.save({"a": np.array([{}, None])}, tmp_path / "a.pt")
    result = call("import", tmp_path / "a.pt", run)
    assert result.code == 1
    assert "is a pickle that needs numpy.dtype('O8')" in result.err


def test_a_part_of_a_folder_is_refused_with_the_rest(tmp_path, run, call):
    dcp.save({"a": counting(3)}, checkpoint_id=tmp_path / "dcp")
    assert "The rest is .metadata" in call("import", tmp_path / "dcp/__0_0.distcp", run).err

    for name in ("first", "second"):
        safetensors.torch.save_file({f"{name}.weight": counting(2)}, tmp_path / name)
    (tmp_path / "all.index.json").write_text('{"weight_map": {"first.weight": "first", "second.weight": "second"}}')
    assert "The rest is second" in call("import", tmp_path / "first", run).err
    assert steps(run) == []

    assert call("import", tmp_path / "all.index.json", run).code == 0
    assert list(streamckpt.load(run).state["model"]) == ["first.weight", "second.weight"]


def test_what_the_process_has_on_torchs_allow_list_neither_interferes_nor_is_lost(tmp_path, run, call):
    """Importing Megatron lists these."""
    listed = [argparse.Namespace, np.ndarray, np.dtype, np.dtypes.UInt32DType, np.empty(0).__reduce__()[0]]
    torch.save({"keys": np.arange(3, dtype=np.uint32), "args": argparse.Namespace(lr=1)}, tmp_path / "state.pt")
    with torch.serialization.safe_globals(listed):
        before = set(torch.serialization.get_safe_globals())
        assert call("import", tmp_path / "state.pt", run).code == 0
        assert set(torch.serialization.get_safe_globals()) == before
    assert_same(streamckpt.load(run).state["keys"], np.arange(3, dtype=np.uint32))
