"""An interrupted job goes on as if it had not been, and a checkpoint moves between layouts."""

import pytest

from tests.support.runs import steps
from tests.torchtitan.jobs import assert_equal_states, fail, kill, ours, preempt, train

DATA = ("dataloader.",)


@pytest.mark.parametrize(
    ("size", "layout"),
    [
        (2, {"model": "tied", "ema": True}),
        (2, {"pp": 2, "schedule": "Interleaved1F1B", "ema": True}),
        (4, {"model": "mixture", "ep": 2, "tp": 2}),
    ],
    ids=["fsdp", "pp", "ep-tp"],
)
def test_a_killed_job_equals_an_unbroken_one(assets, tmp_path, size, layout):
    unbroken = train(size, assets, tmp_path / "unbroken", None, **layout)

    assert train(size, assets, tmp_path, ours(interval=2), end=(kill, 4), **layout) is None
    resumed = train(size, assets, tmp_path, ours(interval=2), **layout)

    assert resumed.loaded["train_state.step"] == 2
    assert_equal_states(resumed.final, unbroken.final)
    assert steps(tmp_path / "checkpoint") == [2, 4, 6]
    assert not resumed.warnings


@pytest.mark.parametrize("ending", [kill, fail])
def test_with_snapshots_a_crash_costs_a_step(assets, tmp_path, unbroken, sidecar, ending):
    manager = ours(snapshot_every=1, daemon=str(sidecar.socket))
    if ending is kill:
        train(2, assets, tmp_path, manager, end=(kill, 5))
    else:
        with pytest.raises(AssertionError, match="the loss has blown up"):
            train(2, assets, tmp_path, manager, end=(fail, 5))

    resumed = train(2, assets, tmp_path, manager)

    assert resumed.loaded["train_state.step"] in (3, 4)
    assert_equal_states(resumed.final, unbroken.final)


def test_a_preemption_of_one_rank_saves_the_step(assets, tmp_path, unbroken):
    assert train(2, assets, tmp_path, ours(), end=(preempt, 3)) is None
    assert steps(tmp_path / "checkpoint") == [3]
    assert_equal_states(train(2, assets, tmp_path, ours()).final, unbroken.final)


@pytest.mark.parametrize(
    ("model", "layouts"),
    [
        (
            "llama",
            [
                (2, {}),
                (4, {"tp": 2}),
                (4, {"pp": 2}),  # The same ranks now read other data.
                (4, {"pp": 2, "schedule": "Interleaved1F1B"}),
                (4, {"pp": 2, "schedule": "ZBVZeroBubble"}),
                (2, {"replicas": 2}),
            ],
        ),
        (
            "mixture",
            [(2, {"ep": 2}), (4, {"ep": 4, "tp": 2}), (4, {"ep": 2, "pp": 2, "schedule": "Interleaved1F1B"}), (2, {})],
        ),
    ],
    ids=["llama", "mixture"],
)
@pytest.mark.timeout(900)
def test_each_layout_resumes_the_one_before_with_its_place_in_the_data(assets, tmp_path, model, layouts):
    """All have two data-parallel ranks, which is what torchtitan's loader asks for."""
    manager = ours(last_save_model_only=False)
    jobs = []
    for step, (size, layout) in enumerate(layouts, start=1):
        jobs.append(train(size, assets, tmp_path, manager, model=model, ema=True, steps=step, **layout))
        if step > 1:
            assert_equal_states(jobs[-1].loaded, jobs[-2].final)

    for rank in jobs[0].batches:
        batches = [batch for job in jobs for batch in job.batches[rank]]
        reference = train(2, assets, tmp_path / rank, None, steps=len(batches))
        assert batches == reference.batches[rank]


def test_ranks_that_must_draw_alike_do_not_resume_the_seeds_of_different_stages(assets, tmp_path):
    assert train(2, assets, tmp_path, ours(), steps=1, pp=2).seeds == [0, 1]
    resumed = train(2, assets, tmp_path, ours(), steps=2, tp=2)
    assert resumed.seeds == [0, 0]
    assert "this random state was left as it is" in resumed.warnings[0]


@pytest.mark.parametrize("size", [1, 4])
def test_another_data_parallel_degree_needs_the_data_left_out(assets, tmp_path, size):
    saved = train(2, assets, tmp_path, ours(), steps=2)

    with pytest.raises(AssertionError, match="exclude_from_loading leaves a state out"):
        train(size, assets, tmp_path, ours(), steps=3)
    resumed = train(size, assets, tmp_path, ours(exclude_from_loading=["dataloader"]), steps=3)

    assert_equal_states(resumed.loaded, saved.final, but=DATA)
