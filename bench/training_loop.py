"""What saves cost a training loop, in which stretches with a save alternate with quiet stretches that have none."""

import statistics
import time
from typing import NamedTuple

from bench import cpu_time

QUIET_STEPS = 3  # After each save.


class SaveStretch(NamedTuple):
    """From the call of a save to the end of the step in which it became durable. All times are in seconds.

    Attributes:
        steps: How many steps were trained in it.
        seconds: Its length.
        blocks: The length of the call.
        step_cpu: The training thread's CPU time in the steps.
        all_cpu: The CPU time of all threads and helper processes, that of the steps included.
    """

    steps: int
    seconds: float
    blocks: float
    step_cpu: float
    all_cpu: float


def train_beside_save(step, contender, number):
    """Starts a save, and calls `step` until the save is durable. Returns the `SaveStretch`."""
    all_cpu = []
    with cpu_time.counted(all_cpu):
        began = time.perf_counter()
        contender.start(number)
        blocks = time.perf_counter() - began
        cpu_before_steps = time.thread_time()
        step(contender)
        steps = 1
        while not contender.done():
            step(contender)
            steps += 1
        step_cpu = time.thread_time() - cpu_before_steps
        seconds = time.perf_counter() - began
        contender.wait()
    return SaveStretch(steps=steps, seconds=seconds, blocks=blocks, step_cpu=step_cpu, all_cpu=all_cpu[0])


def train_quietly(step, contender):
    """Trains a quiet stretch, and returns the seconds of each of its steps."""
    seconds = []
    for _ in range(QUIET_STEPS):
        began = time.perf_counter()
        step(contender)
        seconds.append(time.perf_counter() - began)
    return seconds


def cost_of_a_save(stretches, quiet_steps):
    """The mean cost of the saves in `stretches`, in seconds by measure. `quiet_steps` are all of the same loop's.

    "lost" is all that the stretches took beyond as many quiet steps. "stalled" needs no such baseline, and so is
    steadier: it is the time in the call, plus the time in which the training thread was not running. It misses what
    the steps lose to a busy memory bus.
    """
    quiet_step = statistics.mean(quiet_steps)
    return {
        "lost": statistics.mean(each.seconds - each.steps * quiet_step for each in stretches),
        "stalled": statistics.mean(each.seconds - each.step_cpu for each in stretches),
        "save cpu": statistics.mean(each.all_cpu - each.step_cpu for each in stretches),
    }
