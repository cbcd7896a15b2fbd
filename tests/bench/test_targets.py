"""Who runs when in bench.peers, and how its samples are judged."""

import pytest

from bench import races, targets
from bench.intervals import MET, MISSED, OPEN
from bench.races import Effort, Race


def judged(race, contenders):
    results = {"machine": {"link rate": 50e6}, "samples": {race: contenders}}
    return {(result.target.measure, result.target.peer): result for result in targets.judge(results)}


@pytest.mark.parametrize("target", targets.TARGETS, ids=lambda target: " ".join(map(str, target[:4])))
def test_the_default_run_has_rounds_enough_to_judge_each_target(target):
    efforts = races.RACES[target.race].contenders
    names = {target.ours, target.peer} - {None, targets.LINK}
    if races.CODECS in efforts:
        names = {races.CODECS}
    for name in names:
        effort = efforts[name]
        assert effort.rounds >= 2
        if target.measure in ("lost", "stalled", "save cpu"):
            assert effort.loop_saves
        if target.measure == "durable":
            assert effort.idle_saves >= (1 if effort.loop_saves else 2)


def test_the_order_is_reversed_every_round_and_a_contender_stops_after_its_own_rounds():
    race = Race("gpt2", {"a": Effort(rounds=3), "b": Effort(rounds=2), "c": Effort(rounds=1)})
    assert list(races.turns_of(race)) == [(1, "a"), (1, "b"), (1, "c"), (2, "b"), (2, "a"), (3, "a")]


def test_a_peer_that_seems_to_lose_nothing_leaves_the_verdict_open():
    sidecar = {"lost": [[0.16], [0.165], [0.17]]}
    tuned = {"lost": [[0.3], [-0.3], [0.003]]}
    (result,) = judged("distilgpt2", {"sidecar": sidecar, "DCP tuned": tuned}).values()
    assert result.found.value is None
    assert result.verdict == OPEN


def test_only_the_rounds_in_which_both_ran_are_compared():
    thread = {"durable": [[1.0], [1.0], [9.0]]}
    zstd = {"durable": [[5.0], [5.0]]}
    result = judged("distilgpt2", {"thread": thread, "DCP zstd": zstd})["durable", "DCP zstd"]
    assert (result.found.value, result.rounds, result.verdict) == (0.2, 2, MET)


def test_speeds_have_lower_limits():
    ours = {"encode": [[6.0], [6.0]], "decode": [[2.0], [2.0]]}
    zipnn = {"encode": [[1.0], [1.0]], "decode": [[1.0], [1.0]]}
    results = judged("codec, bf16", {"streamckpt": ours, "ZipNN": zipnn})
    assert results["encode", "ZipNN"].verdict == MET
    assert results["decode", "ZipNN"].verdict == MISSED


@pytest.mark.parametrize(("size", "verdict"), [(0.6709, MET), (0.6711, MISSED)])
def test_a_size_is_judged_by_itself_and_unrounded(size, verdict):
    assert judged("SmolLM2", {"thread": {"first size": [[size], [size]]}})["first size", None].verdict == verdict


def test_a_save_to_s3_is_compared_with_its_raw_bytes_at_the_speed_of_the_link():
    thread = {"durable": [[16.0], [16.0]], "bytes": [[1e9], [1e9]]}
    assert judged("distilgpt2, S3", {"thread": thread})["durable", targets.LINK].found.value == 0.8
