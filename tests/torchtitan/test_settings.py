"""torchtitan's own checkpoint settings. Its own manager is the oracle."""

import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torchtitan.config import Function

import streamckpt
from tests.support.compare import assert_same_items
from tests.support.ranks import on_ranks
from tests.support.runs import files, steps
from tests.torchtitan.jobs import assert_equal_states, build, kill, ours, theirs, train

ALL_BUT_THE_MODEL = ("optimizer.", "lr_scheduler.", "train_state.", "dataloader.", "ema.")


def stock_steps(folder):
    return sorted(int(path.parent.name.removeprefix("step-")) for path in folder.glob("checkpoint/step-*/.metadata"))


def read_dcp(folder):
    dcp_to_torch_save(folder, folder.parent / "whole.pt")
    return torch.load(folder.parent / "whole.pt")


def is_multiple_of_three(step):
    return step % 3 == 0


def test_the_same_steps_are_saved_and_kept(assets, tmp_path):
    for name, settings in {
        "all": {"interval": 3, "enable_first_step_checkpoint": True, "keep_latest_k": 0},
        "some": {"interval": 1, "keep_latest_k": 2, "purge_exempt": Function.Config(fn=is_multiple_of_three)},
    }.items():
        train(1, assets, tmp_path / name / "theirs", theirs(**settings), steps=8)
        train(1, assets, tmp_path / name / "ours", ours(**settings), steps=8)
        assert steps(tmp_path / name / "ours/checkpoint") == stock_steps(tmp_path / name / "theirs")


def test_a_run_goes_on_from_torchtitans_own_checkpoint_and_leaves_it(assets, tmp_path, unbroken):
    train(2, assets, tmp_path, theirs(interval=2), end=(kill, 3))
    before = files(tmp_path / "checkpoint/step-2")

    train(2, assets, tmp_path, ours(interval=1, keep_latest_k=2), end=(kill, 5))
    resumed = train(2, assets, tmp_path, ours(interval=1, keep_latest_k=2))

    assert resumed.loaded["train_state.step"] == 4
    assert_equal_states(resumed.final, unbroken.final)
    assert files(tmp_path / "checkpoint/step-2") == before
    assert steps(tmp_path / "checkpoint") == [5, 6] and not resumed.warnings


def test_load_step_goes_back_to_a_step_of_either_manager(assets, tmp_path, unbroken):
    settings = {"interval": 1, "last_save_model_only": False}
    train(2, assets, tmp_path, theirs(**settings), steps=2)
    train(2, assets, tmp_path, ours(**settings), steps=5)

    back_to_ours = train(2, assets, tmp_path, ours(**settings, load_step=3), steps=4)
    assert back_to_ours.loaded["train_state.step"] == 3

    back_to_theirs = train(2, assets, tmp_path, ours(**settings, load_step=1), steps=3)
    assert back_to_theirs.loaded["train_state.step"] == 1
    assert "Its first save abandons steps 3, 4, 5" in back_to_theirs.warnings[0]

    restarted = train(2, assets, tmp_path, ours(**settings))
    assert restarted.loaded["train_state.step"] == 3
    assert_equal_states(restarted.final, unbroken.final)

    with pytest.raises(AssertionError, match="CheckpointNotFoundError.*77"):
        train(1, assets, tmp_path, ours(load_step=77))


def test_a_run_goes_back_to_torchtitans_own_manager(assets, tmp_path, unbroken):
    train(2, assets, tmp_path, ours(interval=3), end=(kill, 4))
    train(2, assets, tmp_path, ours(last_save_model_only=False), steps=3)
    resumed = train(2, assets, tmp_path, theirs())
    assert resumed.loaded["train_state.step"] == 3
    assert_equal_states(resumed.final, unbroken.final)


def test_a_later_checkpoint_of_torchtitans_own_gets_a_warning(assets, tmp_path):
    train(1, assets, tmp_path, ours(last_save_model_only=False), steps=1)
    train(1, assets, tmp_path, theirs(last_save_model_only=False), steps=3)
    resumed = train(1, assets, tmp_path, ours(), steps=2)
    assert resumed.loaded["train_state.step"] == 1
    assert "--resume-step 3" in resumed.warnings[0]


@pytest.mark.parametrize(
    "settings",
    [
        {"exclude_from_loading": ["optimizer", "lr_scheduler"]},
        {"exclude_from_loading": ["ema", "dataloader"]},
        {"load_only": True, "interval": 1},
    ],
    ids=["optimizer", "ema", "load_only"],
)
def test_a_resume_takes_what_torchtitans_own_does(assets, tmp_path, settings):
    outcomes = {}
    for manager in (ours, theirs):
        folder = tmp_path / manager.__name__
        train(2, assets, folder, manager(last_save_model_only=False), steps=2, ema=True)
        before = files(folder / "checkpoint")
        outcomes[manager] = train(2, assets, folder, manager(**settings), steps=4, ema=True)
        assert (files(folder / "checkpoint") == before) == ("load_only" in settings)
    assert_equal_states(outcomes[ours].final, outcomes[theirs].final)
    assert not outcomes[ours].warnings


def test_load_only_does_not_take_a_damaged_run_for_an_empty_one(assets, tmp_path):
    streamckpt.save(tmp_path / "checkpoint", {"epoch": 1}, step=2)
    (tmp_path / "checkpoint/step-00000002/meta.json").write_text("{")
    with pytest.raises(AssertionError, match="CorruptCheckpointError"):
        train(1, assets, tmp_path, ours(load_only=True), steps=1)


def test_an_exempt_step_that_a_dead_job_could_not_pin_is_kept(assets, tmp_path):
    train(1, assets, tmp_path, ours(), steps=3)
    train(1, assets, tmp_path, ours(interval=1, keep_latest_k=2, purge_exempt=Function.Config(fn=is_multiple_of_three)))
    assert steps(tmp_path / "checkpoint") == [3, 5, 6]


def test_an_average_may_be_switched_off(assets, tmp_path):
    saved = train(1, assets, tmp_path, ours(), steps=2, ema=True)
    assert_equal_states(train(1, assets, tmp_path, ours(), steps=3).loaded, saved.final, but=("ema.",))


def test_another_dtype_is_cast_to_as_by_torchtitan(assets, tmp_path):
    outcomes = []
    for manager in (ours, theirs):
        train(1, assets, tmp_path / manager.__name__, manager(last_save_model_only=False), steps=2)
        outcomes.append(train(1, assets, tmp_path / manager.__name__, manager(), steps=3, dtype="bfloat16"))
    assert_equal_states(outcomes[0].final, outcomes[1].final)


def test_initial_load_path_takes_a_run_or_a_step_until_there_is_a_checkpoint(assets, tmp_path, unbroken):
    source = train(2, assets, tmp_path / "source", ours(), steps=3)
    run = tmp_path / "source/checkpoint"

    weights_only = train(2, assets, tmp_path / "weights", ours(initial_load_path=str(run)), steps=1, tp=2)
    assert_equal_states(weights_only.loaded, source.final, but=ALL_BUT_THE_MODEL)
    assert weights_only.loaded["train_state.step"] == 0

    whole = ours(interval=4, initial_load_path=streamckpt.checkpoints(run)[-1].url, initial_load_model_only=False)
    train(2, assets, tmp_path / "whole", whole, end=(kill, 5))
    restarted = train(2, assets, tmp_path / "whole", whole)
    assert restarted.loaded["train_state.step"] == 4
    assert_equal_states(restarted.final, unbroken.final)


def drop_a_layer(config):
    config.model.layers.pop()


def test_an_initial_checkpoint_may_have_more_than_the_model_but_no_less(assets, tmp_path):
    train(1, assets, tmp_path / "large", ours(last_save_model_only=False), steps=1)
    small = {}
    for manager, path in [(ours, "checkpoint"), (theirs, "checkpoint/step-1")]:
        from_large = manager(initial_load_path=str(tmp_path / "large" / path), initial_load_model_only=False)
        small[manager] = train(1, assets, tmp_path / manager.__name__, from_large, steps=2, change=drop_a_layer)
    assert_equal_states(small[ours].final, small[theirs].final)
    assert "model.layers.3" in small[ours].warnings[0]

    with pytest.raises(AssertionError, match="StateMismatchError: .* lacks model.layers.3"):
        train(2, assets, tmp_path, ours(initial_load_path=str(tmp_path / "ours/checkpoint")), pp=2)


def _make_seed(assets, folder):
    trainer = build(assets, folder, ours(), is_seed=True)
    trainer.engine.save_checkpoint(last_step=True)
    trainer.close()


def test_a_seed_checkpoint_starts_any_layout(assets, tmp_path):
    on_ranks(1, _make_seed, assets, tmp_path)
    seed = {f"model.{key}": tensor for key, tensor in read_dcp(tmp_path / "checkpoint/step-0").items()}
    assert_equal_states(train(2, assets, tmp_path, ours(), steps=1, pp=2).loaded, seed, but=ALL_BUT_THE_MODEL)


def test_the_last_step_is_saved_whole_and_exported_as_by_torchtitan(assets, tmp_path):
    for manager in (ours, theirs):
        last = train(2, assets, tmp_path / manager.__name__, manager(export_dtype="bfloat16"), steps=2)
    export = tmp_path / "ours/checkpoint/step-2"
    expected = read_dcp(tmp_path / "theirs/checkpoint/step-2")
    assert_same_items(read_dcp(export), expected)

    shutil.rmtree(export)  # As if the job had died just before.
    restarted = train(2, assets, tmp_path / "ours", ours(export_dtype="bfloat16"), steps=2)
    assert_equal_states(restarted.final, last.final)
    assert_same_items(read_dcp(export), expected)


def test_hugging_faces_files_are_written_and_read_as_by_torchtitan(assets, tmp_path):
    exports = []
    for manager in (ours, theirs):
        last = train(2, assets, tmp_path / manager.__name__, manager(last_save_in_hf=True), steps=2)
        (export,) = (tmp_path / manager.__name__).glob("checkpoint/step-2/model-*.safetensors")
        exports.append(export)
    assert_same_items(*map(load_file, exports))

    from_export = ours(initial_load_path=str(exports[0].parent), initial_load_in_hf=True)
    started = train(2, assets, tmp_path / "next", from_export, steps=1)
    assert_equal_states(started.loaded, last.final, but=ALL_BUT_THE_MODEL)


def test_the_folder_may_be_in_s3(assets, tmp_path, unbroken, s3_run):
    manager = ours(folder=s3_run, interval=2)
    train(2, assets, tmp_path, manager, end=(kill, 4))
    assert_equal_states(train(2, assets, tmp_path, manager).final, unbroken.final)
    assert steps(s3_run) == [2, 4, 6]
