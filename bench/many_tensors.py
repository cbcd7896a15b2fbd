"""A load of many small tensors: its time beside an earlier commit's, and its peak memory for each tensor.

Each round has a new process for each tree, and the two take turns load by load. Each reads a checkpoint that its own
tree wrote, on a local disk. Memory is the peak resident growth in the first load of a process that has never
saved, since memory that a save has freed would hide it. It is compared with that for the same bytes in a tenth of
the tensors, which leaves out the read buffers and all else that any load of that size needs.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from bench import earlier, intervals

MOST_RATIO = 0.3
MOST_BYTES_PER_TENSOR = 2000
ELEMENTS = 4096
TARGET_STATE = "list"  # The targets are set for this one.
STATES = {
    "list": "a ParameterList of fp32 tensors with 4,096 elements",
    "dict": "a plain dict of the same tensors",
    "nested": "Linear(64, 64) layers, three levels deep",
    "adamw": "such layers, and their AdamW state",
    "fsdp2": "the same under FSDP2, on one rank",
}
_PROCESS = Path(__file__).with_name("many_tensors_process.py")


def _start(tree, *arguments):
    # With -P, the script's own folder cannot shadow anything.
    command = [sys.executable, "-P", _PROCESS, *map(str, arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(command, cwd=tree, env=earlier.environment_of(tree), text=True, **pipes)


def _answer(process):
    line = process.stdout.readline()
    if not line:
        sys.exit("A measuring process failed.")
    return json.loads(line)


def _save(tree, run, state):
    """Saves the state with that tree's streamckpt, and returns the digest of its values."""
    with _start(tree, "save", run, *state) as process:
        return _answer(process)


def _take_turns(runs, state, loads, digest):
    """One round: for each tree in `runs`, the measurements of its loads."""
    with contextlib.ExitStack() as stack:
        processes = {tree: stack.enter_context(_start(tree, "load", run, *state)) for tree, run in runs.items()}
        for process in processes.values():
            _answer(process)  # It has built its state.
        results = {tree: [] for tree in runs}
        order = list(runs)
        for _ in range(loads):
            for tree in order:
                print(file=processes[tree].stdin, flush=True)
                result = _answer(processes[tree])
                if result["digest"] != digest:
                    sys.exit(f"The streamckpt in {tree} loaded other values than were saved.")
                results[tree].append(result)
            order.reverse()
    return results


def _measure(trees, state, rounds, loads):
    """For each tree, its rounds of loads. `state` is its kind, the number of tensors, and the elements of each."""
    with tempfile.TemporaryDirectory(dir=".") as folder:
        runs = {tree: Path(folder, str(number)).absolute() for number, tree in enumerate(trees)}
        (digest,) = {_save(tree, run, state) for tree, run in runs.items()}
        results = []
        for _ in range(rounds):
            results.append(_take_turns(runs, state, loads, digest))
            runs = dict(reversed(runs.items()))
    return {tree: [result[tree] for result in results] for tree in trees}


def _samples(rounds, key):
    return [[load[key] for load in loads] for loads in rounds]


def _bytes_per_tensor(few_rounds, many_rounds, added_tensors):
    pairs = zip(few_rounds, many_rounds, strict=True)
    return intervals.mean([[(many[0]["peak"] - few[0]["peak"]) / added_tensors] for few, many in pairs])


def _compare(then, state, arguments):
    """Prints the figures for one state, and returns those that have targets."""
    now = earlier.ROOT
    count = arguments.tensors
    many = _measure([then, now], (state, count, ELEMENTS), arguments.rounds, arguments.loads)
    few = _measure([then, now], (state, count // 10, ELEMENTS * 10), arguments.rounds, loads=1)

    print(f"{count:,} tensors in {STATES[state]}. This tree, then {arguments.against}:")
    ratios = {}
    for key in ("seconds", "CPU seconds"):
        ours = _samples(many[now], key)
        theirs = _samples(many[then], key)
        ratios[key] = intervals.ratio(ours, theirs)
        print(f"  {key}: {intervals.mean(ours):.2f} and {intervals.mean(theirs):.2f}, ratio {ratios[key]:.2f}")
    slopes = {tree: _bytes_per_tensor(few[tree], many[tree], count - count // 10) for tree in (now, then)}
    print(f"  peak bytes for each tensor: {slopes[now]:.0f} and {slopes[then]:.0f}", flush=True)
    return ratios["seconds"], slopes[now]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    earlier.add_option(parser)
    parser.add_argument("--states", nargs="+", choices=STATES, default=[TARGET_STATE])
    parser.add_argument("--tensors", type=int, default=30_000)
    parser.add_argument("--rounds", type=int, default=5, help="each has new processes, which differ in speed")
    parser.add_argument("--loads", type=int, default=3, help="in each round")
    arguments = parser.parse_args()
    verdicts = {}
    with tempfile.TemporaryDirectory() as tree:
        earlier.check_out(arguments.against, tree)
        for state in arguments.states:
            ratio, slope = _compare(tree, state, arguments)
            if state == TARGET_STATE:
                verdicts[f"at most {MOST_RATIO} of the time"] = intervals.at_most(ratio, MOST_RATIO)
                verdicts[f"at most {MOST_BYTES_PER_TENSOR} bytes"] = intervals.at_most(slope, MOST_BYTES_PER_TENSOR)
    for target, verdict in verdicts.items():
        print(f"{target}: {verdict}")
    return intervals.MISSED not in verdicts.values()


if __name__ == "__main__":
    sys.exit(0 if main() else "A target was missed.")
