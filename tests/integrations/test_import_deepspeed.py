"""`streamckpt import` of the folders that real DeepSpeed engines wrote."""

import os
import shutil

import deepspeed
import fsspec
import pytest
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

import streamckpt
from tests.integrations.test_deepspeed import build, contents, parameter_groups, train
from tests.support import models
from tests.support.compare import assert_same, assert_same_items
from tests.support.ranks import passes_on_ranks, run_script

KINDS = [(1, "fp32"), (1, "bf16"), (2, "bf16"), (2, "fp16"), (3, "fp32"), (3, "bf16")]
WITHOUT_ZERO = [(0, "fp32"), (0, "bf16")]
STEPS = 5


def _go_on(engine):
    models.seed(7 + dist.get_rank())
    for _ in range(3):
        train(engine)


def _masters_and_moments(engine):
    """Without ZeRO, they are in the wrapper's own lists, in the order of the groups."""
    optimizer = getattr(engine.optimizer, "optimizer", engine.optimizer)
    names = {parameter: name for name, parameter in engine.module.named_parameters()}
    found = {}
    for parameters, group in zip(parameter_groups(engine.module), optimizer.param_groups, strict=True):
        for parameter, master in zip(parameters, group["params"], strict=True):
            found[names[parameter]] = master.detach().clone()
            for key in ("exp_avg", "exp_avg_sq"):
                found[f"{names[parameter]}/{key}"] = optimizer.state[master][key].clone()
    return found


def _save_each_kind(root):
    """By kind: the contents when it was saved, and after going on without a break."""
    results = {}
    for kind in KINDS + WITHOUT_ZERO:
        # DeepSpeed's getters ignore the order of round robin, so only a kind that is not asked for them has it.
        engine = build(*kind, round_robin_gradients=kind == (1, "bf16"))
        for _ in range(STEPS):
            train(engine)
        engine.save_checkpoint(root / str(kind), client_state={"epoch": 2})
        read = _masters_and_moments if kind in WITHOUT_ZERO else contents
        saved = read(engine)
        _go_on(engine)
        results[kind] = (saved, read(engine), engine.module.shift.clone())
    return results


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("deepspeed")
    return root, passes_on_ranks(2, _save_each_kind, root)[0]


@pytest.mark.parametrize("kind", KINDS + WITHOUT_ZERO, ids=str)
def test_a_plain_model_and_optimizer_get_the_masters_and_the_moments(saved, run, call, kind):
    root, results = saved
    expected, _, buffer = results[kind]
    imported = call("import", root / str(kind), run, "--json").json
    assert (imported["kind"], imported["step"], imported["left_behind"]) == ("DeepSpeed", STEPS, [])

    model = models.Net()
    weights, biases = parameter_groups(model)
    optimizer = torch.optim.AdamW([{"params": weights}, {"params": biases}])
    state = {"model": model, "model_optim": optimizer, "model_client_state": {}}
    streamckpt.load(run, state, cast=kind[1] != "fp32")
    assert state["model_client_state"] == {"epoch": 2}
    assert [group["weight_decay"] for group in optimizer.param_groups] == [0.01, 0.0]
    assert_same(model.shift, buffer.float())
    assert len({id(own["step"]) for own in optimizer.state.values()}) == len(weights + biases)

    if kind not in WITHOUT_ZERO:
        theirs = get_fp32_state_dict_from_zero_checkpoint(root / str(kind))
        assert_same_items({key: model.state_dict()[key] for key in theirs}, {k: v.float() for k, v in theirs.items()})
    if kind != (1, "bf16"):
        for name, parameter in model.named_parameters():
            if parameter in optimizer.state:
                assert_same(parameter.detach(), expected[name])
                for key in ("exp_avg", "exp_avg_sq"):
                    assert_same(optimizer.state[parameter][key], expected[f"{name}/{key}"])


def _resume_each_kind(runs, go_on):
    results = {}
    for kind, stage in runs.items():
        engine = build(stage[0], kind[1], init=1, round_robin_gradients=go_on and kind == (1, "bf16"))
        with streamckpt.Checkpointer(stage[1], {"model": engine, "model_client_state": {}}) as ckpt:
            assert ckpt.resume() == STEPS
        if go_on:
            _go_on(engine)
        results[kind] = contents(engine)
    return results


def test_an_engine_goes_on_as_an_unbroken_one_and_loads_at_another_stage_and_world_size(saved, tmp_path, call):
    root, results = saved
    for kind in KINDS:
        assert call("import", root / str(kind) / f"global_step{STEPS}", tmp_path / str(kind)).code == 0

    same = {kind: (kind[0], tmp_path / str(kind)) for kind in KINDS}
    assert_same(passes_on_ranks(2, _resume_each_kind, same, True)[0], {kind: results[kind][1] for kind in KINDS})

    moved = {kind: (stage, tmp_path / str(kind)) for kind, stage in (((2, "bf16"), 3), ((3, "fp32"), 1))}
    assert_same(passes_on_ranks(3, _resume_each_kind, moved, False)[0], {kind: results[kind][0] for kind in moved})


def test_a_folder_on_s3_gives_the_same_and_deepspeed_is_not_imported(saved, tmp_path, s3_run, call):
    root, _ = saved
    for kind in ((2, "bf16"), (3, "bf16"), (0, "bf16")):
        url = f"{s3_run}/{kind[0]}"
        fsspec.filesystem("s3", skip_instance_cache=True).put(str(root / str(kind)), url, recursive=True)
        assert call("import", url, tmp_path / "remote", "--overwrite").code == 0
        assert call("import", root / str(kind), tmp_path / "local", "--overwrite").code == 0
        assert_same(streamckpt.load(tmp_path / "remote").state, streamckpt.load(tmp_path / "local").state)

    script = """
        import sys
        sys.modules["deepspeed"] = None
        from streamckpt.cli import main
        main()
    """
    result = run_script(script, "import", root / str((3, "bf16")), tmp_path / "without")
    assert result.returncode == 0, result.stderr


def test_a_part_is_refused_with_the_rest_or_names_what_it_leaves(saved, tmp_path, run, call):
    root, _ = saved
    tag = root / str((3, "bf16")) / f"global_step{STEPS}"
    for file in tag.iterdir():
        result = call("import", file, run)
        assert result.code == 2
        assert all(other.name in result.err for other in tag.iterdir())
        shutil.copy(file, tmp_path / "renamed.pt")
        assert "only one part of a DeepSpeed checkpoint" in call("import", tmp_path / "renamed.pt", run).err

    for file in tag.iterdir():
        shutil.copytree(tag, tmp_path / "some", dirs_exist_ok=True)
        (tmp_path / "some" / file.name).unlink()
        assert f"{file.name} is missing" in call("import", tmp_path / "some", run).err
    assert not run.exists()

    whole_weights = root / str((1, "fp32")) / f"global_step{STEPS}" / "mp_rank_00_model_states.pt"
    left_behind = call("import", whole_weights, run, "--json").json["left_behind"]
    assert left_behind == [f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt" for rank in range(2)]


def _save_other_layouts(root):
    os.environ.update(LOCAL_RANK=str(dist.get_rank()), RANK=str(dist.get_rank()), WORLD_SIZE="2")
    deepspeed.init_distributed()
    config = {"train_micro_batch_size_per_gpu": 1}
    pipeline = deepspeed.PipelineModule([torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)], num_stages=2)
    experts = torch.nn.Sequential(deepspeed.moe.layer.MoE(4, torch.nn.Linear(4, 4), num_experts=2, ep_size=2))
    for name, model in (("experts", experts), ("pipeline", pipeline)):
        optimizer = torch.optim.AdamW(model.parameters())
        deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0].save_checkpoint(root / name)


def test_experts_and_pipelines_are_refused_by_name(tmp_path, run, call):
    passes_on_ranks(2, _save_other_layouts, tmp_path)
    assert "with mixture-of-experts layers" in call("import", tmp_path / "experts", run).err
    assert "with pipeline parallelism" in call("import", tmp_path / "pipeline", run).err
    assert not run.exists()


def _save_with_float32_gradients(folder):
    """For these, stage 1 has an optimizer of another class, which `zero_to_fp32.py` cannot read."""
    os.environ.update(LOCAL_RANK=str(dist.get_rank()), RANK=str(dist.get_rank()), WORLD_SIZE="3")
    models.seed(0)
    model = models.Net().bfloat16()
    config = {"train_micro_batch_size_per_gpu": 8, "zero_optimization": {"stage": 1}, "bf16": {"enabled": True}}
    config["data_types"] = {"grad_accum_dtype": "fp32"}
    engine = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)[0]
    train(engine)
    engine.save_checkpoint(folder)
    return {
        name: (safe_get_full_fp32_param(parameter).detach(), safe_get_full_optimizer_state(parameter, "exp_avg"))
        for name, parameter in model.named_parameters()
    }


def test_stage_1_with_float32_gradients_on_three_ranks(tmp_path, run, call):
    expected = passes_on_ranks(3, _save_with_float32_gradients, tmp_path / "theirs")[0]
    assert call("import", tmp_path / "theirs", run).code == 0
    model = models.Net()
    optimizer = torch.optim.AdamW(model.parameters())
    streamckpt.load(run, {"model": model, "model_optim": optimizer}, cast=True)
    assert_same({name: (p.detach(), optimizer.state[p]["exp_avg"]) for name, p in model.named_parameters()}, expected)
