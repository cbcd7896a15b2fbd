"""The races of bench.peers: who runs in each, and for how long.

The whole must fit in under an hour on two cores. So the contenders of the main targets have five rounds, those of
the other targets two or three, and those that only give context have one, or none if they are slow.
"""

from typing import NamedTuple

RELEASE = "release, thread"
NO_SAVE = "no save"
LIMITS = "limits"
CODECS = "codecs"


class Effort(NamedTuple):
    """How much a contender runs in a race.

    Attributes:
        rounds: How many turns it has, each in new processes. With 0 it runs only if `--rounds` is given.
        loop_saves: The saves in a turn's training loop, not counting the job's first. With 0 there is no loop.
        idle_saves: The saves with no training beside them. Without a loop, the job's first save is one of them.
        loads: The cold loads of the last save.
    """

    rounds: int
    loop_saves: int = 0
    idle_saves: int = 2
    loads: int = 1


class Race(NamedTuple):
    """The name of a state in `work.WORKS`, and the `Effort` of each contender that saves it, to disk or to S3."""

    work: str
    contenders: dict[str, Effort]
    s3: bool = False


RACES = {
    "distilgpt2": Race(
        "gpt2",
        {
            "safetensors": Effort(rounds=5, loop_saves=1, idle_saves=1, loads=4),
            "DCP default": Effort(rounds=5, loop_saves=2, idle_saves=1, loads=2),
            "thread": Effort(rounds=5, loop_saves=5, idle_saves=1, loads=4),
            RELEASE: Effort(rounds=5, loop_saves=5, idle_saves=1, loads=2),
            "DCP tuned": Effort(rounds=5, loop_saves=5, idle_saves=1),
            "sidecar": Effort(rounds=3, loop_saves=5, idle_saves=1),
            "sidecar, overlap all": Effort(rounds=3, loop_saves=2, idle_saves=0),
            "thread, no compression": Effort(rounds=3, idle_saves=3),
            LIMITS: Effort(rounds=3),
            "DCP zstd": Effort(rounds=2),
            NO_SAVE: Effort(rounds=3, loop_saves=5, idle_saves=0),
            "DCP tuned further": Effort(rounds=1, loop_saves=2, idle_saves=1),
            "TorchSnapshot": Effort(rounds=1, loop_saves=2, idle_saves=1),
            "torch.save": Effort(rounds=1, loop_saves=2, idle_saves=1),
        },
    ),
    "reshard": Race(
        "reshard",
        {
            "thread": Effort(rounds=5, idle_saves=1, loads=3),
            "DCP default": Effort(rounds=5, idle_saves=1, loads=3),
            RELEASE: Effort(rounds=1, idle_saves=1, loads=3),
        },
    ),
    "codec, fp32": Race("gpt2", {CODECS: Effort(rounds=5)}),
    "codec, bf16": Race("smollm", {CODECS: Effort(rounds=5)}),
    "SmolLM2": Race(
        "smollm",
        {
            "thread": Effort(rounds=3, idle_saves=3, loads=3),
            RELEASE: Effort(rounds=3, idle_saves=3, loads=3),
            "DCP default": Effort(rounds=1),
            "DCP tuned": Effort(rounds=0),
            "DCP zstd": Effort(rounds=1),
            "TorchSnapshot": Effort(rounds=1),
            "torch.save": Effort(rounds=1),
            "safetensors": Effort(rounds=1, loads=3),
            LIMITS: Effort(rounds=1),
        },
    ),
    "small": Race(
        "small",
        {
            "thread": Effort(rounds=3, idle_saves=4),
            "DCP default": Effort(rounds=3),
            "sidecar": Effort(rounds=1, idle_saves=4),
            "DCP tuned": Effort(rounds=0),
        },
    ),
    "LoRA": Race(
        "lora",
        {
            "thread": Effort(rounds=1),
            "thread, incremental": Effort(rounds=1),
            "thread, trainable only": Effort(rounds=1),
            "DCP default": Effort(rounds=1),
            "DCP tuned": Effort(rounds=0),
            "safetensors, trainable only": Effort(rounds=1),
        },
    ),
    "SmolLM2, S3": Race(
        "smollm",
        {
            "thread": Effort(rounds=3),
            "DCP default": Effort(rounds=1, idle_saves=1),
            "torch.save": Effort(rounds=1, idle_saves=1),
            LIMITS: Effort(rounds=1),
        },
        s3=True,
    ),
    "distilgpt2, S3": Race(
        "gpt2",
        {
            "thread": Effort(rounds=2),
            "DCP default": Effort(rounds=0),
            LIMITS: Effort(rounds=0),
        },
        s3=True,
    ),
}


def turns_of(race):
    """Yields the round and the contender of each turn. Every other round is in reverse, so that nobody always leads."""
    order = list(race.contenders)
    for number in range(1, 1 + max(effort.rounds for effort in race.contenders.values())):
        for contender in order:
            if number <= race.contenders[contender].rounds:
                yield number, contender
        order.reverse()
