"""The CPU time of this process together with its helpers, such as a sidecar or DCP's writer."""

import contextlib
import os
import time

import psutil


def seconds():
    """The user and system time so far of all threads of this process and of its descendants, alive or reaped.

    The descendants' share has the resolution of a clock tick, 10 ms. The kernel's own threads are not counted.
    """
    own = os.times()
    total = own.children_user + own.children_system
    for helper in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            spent = helper.cpu_times()
            total += spent.user + spent.system + spent.children_user + spent.children_system
    return total + time.process_time()


@contextlib.contextmanager
def counted(samples):
    """Appends the CPU seconds that pass in the block to `samples`."""
    before = seconds()
    yield
    # Finding the helpers takes milliseconds, which are not the block's.
    search_began = time.thread_time()
    after = seconds()
    search = time.thread_time() - search_began
    samples.append(after - before - search)
