"""The targets of bench.peers, and the verdict on each."""

from typing import NamedTuple

from bench import intervals
from bench.races import LIMITS, RELEASE

LINK = "raw bytes over link speed"  # A peer that is computed, not run.


class Target(NamedTuple):
    """A limit on a measure of our contender in a race: over that of `peer`, or absolute if there is no peer."""

    race: str
    measure: str
    ours: str
    peer: str | None
    limit: float
    at_least: bool = False


class Result(NamedTuple):
    """A target, the interval that was found for it from so many `rounds`, and the verdict."""

    target: Target
    found: intervals.Interval
    rounds: int
    verdict: str


TARGETS = [
    Target("codec, fp32", "encode", "streamckpt", "ZipNN", 5, at_least=True),
    Target("codec, bf16", "encode", "streamckpt", "ZipNN", 5, at_least=True),
    Target("codec, fp32", "decode", "streamckpt", "ZipNN", 2.5, at_least=True),
    Target("codec, bf16", "decode", "streamckpt", "ZipNN", 2.5, at_least=True),
    # The first save has the state as it was trained. The loop's steps repeat one gradient, and so move away from it.
    Target("distilgpt2", "first size", "thread", None, 0.832),
    Target("SmolLM2", "first size", "thread", None, 0.671),
    Target("distilgpt2", "save cpu", "thread", RELEASE, 0.55),
    Target("distilgpt2", "load cpu", "thread", RELEASE, 0.4),
    Target("distilgpt2", "load", "thread", "DCP default", 0.35),
    Target("distilgpt2", "load", "thread", "safetensors", 0.95),
    Target("reshard", "load", "thread", "DCP default", 0.7),
    Target("distilgpt2", "stalled", "thread", "DCP tuned", 0.7),
    Target("distilgpt2", "lost", "sidecar", "DCP default", 0.2),
    Target("distilgpt2", "lost", "sidecar", "DCP tuned", 0.6),
    Target("distilgpt2", "lost", "thread", "DCP default", 0.4),
    Target("distilgpt2", "blocks", "thread", "DCP default", 0.07),
    Target("distilgpt2", "blocks", "thread", "DCP tuned", 0.35),
    Target("distilgpt2", "blocks", "sidecar, overlap all", "DCP tuned", 0.1),
    Target("small", "blocks", "thread", "DCP default", 0.15),
    Target("distilgpt2", "durable", "thread", "DCP tuned", 0.6),
    Target("distilgpt2", "durable", "thread", "DCP zstd", 0.25),
    Target("distilgpt2", "durable", "thread, no compression", LIMITS, 1.2),
    Target("distilgpt2, S3", "durable", "thread", LINK, 0.88),
    Target("SmolLM2, S3", "durable", "thread", LINK, 0.72),
]


def judge(results):
    """The `Result` of each target that `results`, the content of a peers.json, has samples for."""
    judged = (_judge(target, results) for target in TARGETS)
    return [result for result in judged if result]


def _judge(target, results):
    ours = _rounds(results, target.race, target.ours, target.measure)
    if target.peer is None:
        if not ours:
            return None
        rounds = len(ours)
        found = intervals.mean(ours)
    else:
        theirs = _rounds_of_peer(target, results)
        rounds = min(len(ours), len(theirs))  # Those in which both ran.
        if not rounds:
            return None
        found = intervals.ratio(ours[:rounds], theirs[:rounds])
    if target.at_least:
        return Result(target, found, rounds, intervals.at_least(found, target.limit))
    return Result(target, found, rounds, intervals.at_most(found, target.limit))


def _rounds_of_peer(target, results):
    if target.peer != LINK:
        return _rounds(results, target.race, target.peer, target.measure)
    rate = results["machine"]["link rate"]
    return [[raw_bytes / rate] for (raw_bytes,) in _rounds(results, target.race, target.ours, "bytes")]


def _rounds(results, race, contender, measure):
    return results["samples"].get(race, {}).get(contender, {}).get(measure, [])
