"""`streamckpt import`, on files that the other tools wrote themselves."""

import fractions
import os
import pickle
import weakref

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint._extension import ZStandard
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

import streamckpt
from streamckpt.convert.importers.dcp import DcpShards
from tests.support import models
from tests.support.compare import assert_same, assert_same_items, counting
from tests.support.ranks import passes_on_ranks
from tests.support.runs import steps


def _save_with_dcp_alone(state_dict, folder):
    with pytest.warns(UserWarning):  # DCP warns that it has no process group.
        dcp.save(state_dict, checkpoint_id=folder, no_dist=True)


def _train_and_save_with_dcp(folder, wrappers, flatten):
    """On each rank. With `flatten`, it also uses DCP's compression. Returns what a restore must give."""
    state = models.build(wrappers)
    models.train(state, 3)
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    model_dict, optimizer_dict = get_state_dict(state["model"], state["optim"], options=options)
    state_dict = {"model": model_dict, "optim": optimizer_dict, "sched": state["sched"], "notes": {"a": [1, 2]}}
    writer = dcp.FileSystemWriter(folder, _extensions=[ZStandard()] if flatten else None)
    dcp.save(state_dict, storage_writer=writer)
    return models.contents(state), state["sched"].state_dict()


def _resume(run, wrappers):
    state = models.build(wrappers, init=1) | {"notes": {}}
    with streamckpt.Checkpointer(run, state) as ckpt:
        assert ckpt.resume() == 3
        assert state["notes"] == {"a": [1, 2]}
    return models.contents(state), state["sched"].state_dict()


@pytest.mark.slow
@pytest.mark.parametrize(("wrappers", "flatten"), [("fsdp2", False), ("tp", True)])
def test_a_sharded_dcp_folder_with_its_optimizer(tmp_path, run, call, wrappers, flatten):
    expected = passes_on_ranks(2, _train_and_save_with_dcp, tmp_path / "dcp", wrappers, flatten)[0]

    imported = call("import", tmp_path / "dcp", run, "--step", 3, "--json").json
    assert imported["kind"] == "DCP"
    assert imported["modules"] == ["model"]
    assert imported["optimizers"] == ["optim"]

    assert_same(_resume(run, "plain"), expected)
    assert_same(passes_on_ranks(3, _resume, run, "fsdp2")[0], expected)


def test_a_stateful_wrapper_is_renamed_away(tmp_path, run, call):
    trained = models.build()
    models.train(trained, 2)
    model_dict, optimizer_dict = get_state_dict(trained["model"], trained["optim"])
    _save_with_dcp_alone({"app": {"model": model_dict, "optim": optimizer_dict}}, tmp_path / "dcp")
    assert call("import", tmp_path / "dcp", run).code == 0

    fresh = models.build(init=1)
    restored = {"model": fresh["model"], "optim": fresh["optim"]}
    with streamckpt.Checkpointer(run, restored) as ckpt:
        ckpt.resume(rename={"app": ""})
    assert_same(models.contents(restored), models.contents(trained))


def test_loose_weights_a_wrappers_prefix_and_a_schedulers_integer_keys(tmp_path, run, call):
    def build(init):
        state = models.build(init=init)
        return state | {"sched": torch.optim.lr_scheduler.MultiStepLR(state["optim"], [3])}

    trained = build(init=0)
    models.train(trained, 2)
    named_like_ddp = torch.nn.ModuleDict({"module": trained["model"]})
    model_dict, optimizer_dict = get_state_dict(named_like_ddp, trained["optim"])
    _save_with_dcp_alone(model_dict | {"optim": optimizer_dict, "sched": trained["sched"]}, tmp_path / "dcp")
    assert call("import", tmp_path / "dcp", run).code == 0

    restored = build(init=1)
    streamckpt.load(run, restored)
    for state in (trained, restored):  # Both go on past the scheduler's milestone.
        models.seed(0)
        models.train(state, 2)
    assert_same(models.contents(restored), models.contents(trained))


def test_a_dcp_folder_is_read_one_shard_at_a_time(tmp_path, run, call, monkeypatch):
    state = {f"t{number}": counting(5 << 18, start=number) for number in range(6)}
    _save_with_dcp_alone(state, tmp_path / "dcp")
    in_memory = weakref.WeakSet()
    counts_in_memory = []
    real_read = DcpShards.read

    def read_and_count(self, index):
        tensor = real_read(self, index)
        in_memory.add(tensor.untyped_storage())
        counts_in_memory.append(len(in_memory))
        return tensor

    monkeypatch.setattr(DcpShards, "read", read_and_count)
    assert call("import", tmp_path / "dcp", run).code == 0
    assert counts_in_memory == [1] * 6
    assert_same_items(streamckpt.load(run).state, state)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_dict_that_dcp_stored_whole_stays_a_dict(tmp_path, run, call):
    state = {"w": counting(3), "empty": {}, "numbered": {0: "a", 1: "b"}}
    planner = dcp.DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    dcp.save(state, checkpoint_id=tmp_path / "dcp", planner=planner)

    assert call("import", tmp_path / "dcp", run, "--step", 1).code == 0
    assert_same_items(streamckpt.load(run).state, state)


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])
def test_a_torch_save_file_with_a_positional_optimizer(tmp_path, s3_run, call, zipped):
    def build(init):
        state = models.build("dp", init)
        state["model"].module.blocks[1].up.bias.requires_grad_(False)  # It gets no state, so its shape is unknown.
        return state

    trained = build(init=0)
    models.train(trained, 2)
    contents = {name: value.state_dict() for name, value in trained.items()}
    contents |= {"epoch": 7, "torch": torch.__version__}
    del contents["optim"]["param_groups"][0]["decoupled_weight_decay"]  # As an older torch saved it.
    file = tmp_path / "last.ckpt"
    torch.save(contents, file, _use_new_zipfile_serialization=zipped)
    assert "from torch.save as step 0" in call("import", file, s3_run).out

    restored = build(init=1) | {"epoch": 0}
    streamckpt.load(s3_run, restored)
    assert restored["epoch"] == 7
    assert restored["optim"].param_groups[0]["decoupled_weight_decay"]
    assert_same(models.contents(restored), models.contents(trained))

    with pytest.raises(streamckpt.StateMismatchError, match="is a SGD, but a different optimizer"):
        streamckpt.load(s3_run, {"optim": torch.optim.SGD(restored["model"].parameters())})

    second_import = call("import", file, s3_run)
    assert second_import.code == 1
    assert "--overwrite" in second_import.err


def _save_with_torch(model, path):
    torch.save(model.state_dict(), path)


@pytest.mark.parametrize("save", [safetensors.torch.save_model, _save_with_torch], ids=["safetensors", "torch"])
def test_a_file_of_weights_whatever_its_name(tmp_path, run, call, save):
    model = models.Net().bfloat16()
    model.register_buffer("empty", torch.zeros(0, 3))
    model.register_buffer("odd", torch.tensor([True, False, True]))
    save(model, str(tmp_path / "weights"))
    assert call("import", tmp_path / "weights", run).code == 0

    weights = streamckpt.load(run).state["model"]
    assert_same_items(dict(weights), dict(model.state_dict()))
    assert weights["head.weight"].data_ptr() == weights["embed.weight"].data_ptr()  # They are still tied.


def test_a_hugging_face_folder_in_shards(tmp_path, run, call):
    config = transformers.GPT2Config(vocab_size=99, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    original = transformers.GPT2LMHeadModel(config)
    restored = transformers.GPT2LMHeadModel(config)
    original.save_pretrained(tmp_path / "hf", max_shard_size="20KB")
    assert call("import", tmp_path / "hf", run, "--json").json["kind"] == "Hugging Face"

    assert streamckpt.load(run, {"model": restored}).missing == []
    assert_same(restored.state_dict(), original.state_dict())

    streamckpt.merge(run, tmp_path / "back")
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "back")
    assert_same(merged.state_dict(), original.state_dict())


class Trap:
    """An object whose unpickling makes the folder `path`."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_pickle_that_needs_more_is_refused_with_the_reason_and_not_run(tmp_path, run, call):
    evidence = tmp_path / "ran"
    (tmp_path / "dcp-metadata").mkdir()
    (tmp_path / "dcp-metadata/.metadata").write_bytes(pickle.dumps(Trap(evidence)))
    _save_with_dcp_alone({"a": Trap(evidence)}, tmp_path / "dcp-value")
    torch.save({"a": Trap(evidence)}, tmp_path / "trap.pt")
    torch.save({"args": fractions.Fraction(1, 3)}, tmp_path / "args.pt")

    needed_by_source = {
        "dcp-metadata": "mkdir",
        "dcp-value": "mkdir",
        "trap.pt": "mkdir",
        "args.pt": "fractions.Fraction",
    }
    for source, needed in needed_by_source.items():
        result = call("import", tmp_path / source, run)
        assert result.code == 1, result.err
        assert "is a pickle that needs" in result.err
        assert needed in result.err
    assert not evidence.exists()
    assert not run.exists()


def test_what_is_no_checkpoint_or_is_cut_short_commits_nothing(tmp_path, run, call):
    safetensors.torch.save_file({"a.b": counting(100)}, tmp_path / "cut.safetensors")
    torch.save({"a.b": counting(100)}, tmp_path / "cut.pt")
    _save_with_dcp_alone({"a": counting(100)}, tmp_path / "dcp")
    for path in [*tmp_path.glob("cut.*"), *tmp_path.glob("dcp/*.distcp")]:
        path.write_bytes(path.read_bytes()[:-30])

    (tmp_path / "text").write_text("hello")
    (tmp_path / "hf").mkdir()
    index_that_leads_outside = '{"weight_map": {"a": "../cut.safetensors"}}'
    (tmp_path / "hf/model.safetensors.index.json").write_text(index_that_leads_outside)

    for name, content in (("numbered", {1: counting(2)}), ("listed", [counting(3)])):
        (tmp_path / name).mkdir()
        torch.save(content, tmp_path / name / "pytorch_model.bin")

    damaged = ["cut.safetensors", "cut.pt", "dcp", "text", "hf", "numbered", "listed"]
    expected_codes = dict.fromkeys(damaged, 3) | {"missing": 1, ".": 1}
    codes = {source: call("import", tmp_path / source, run).code for source in expected_codes}
    assert codes == expected_codes
    assert steps(run) == []


def test_an_empty_file_of_dcp_is_not_called_left_behind(tmp_path, run, call):
    writer = dcp.FileSystemWriter(tmp_path / "dcp", thread_count=2)
    dcp.save({"weight": torch.ones(2)}, storage_writer=writer, no_dist=True)
    assert 0 in [file.stat().st_size for file in (tmp_path / "dcp").iterdir()]
    (tmp_path / "dcp/__9_0.distcp").write_text("of an earlier save")
    assert call("import", tmp_path / "dcp", run, "--json").json["left_behind"] == ["__9_0.distcp"]


def test_flattened_state_that_is_nested_or_has_no_settings_is_kept(call, tmp_path, run):
    factor = counting(2, 2)
    optimizer = {"state.fc.weight.factors.left": factor, "param_groups.fc.weight.lr": 0.5}
    average = {"state.fc.weight.ema_params.slow": factor + 1}
    _save_with_dcp_alone({"model": {"fc.weight": factor + 2}, "optim": optimizer, "ema": average}, tmp_path / "dcp")

    assert call("import", tmp_path / "dcp", run).code == 0

    state = streamckpt.load(run).state
    assert_same(state["optim"]["state"][0], {"factors": {"left": factor}})
    assert_same(dict(state["ema"]), average)
