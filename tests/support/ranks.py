"""Real processes as gloo ranks."""

import contextlib
import datetime
import io
import os
import socket
import subprocess
import sys
import textwrap
import traceback
import warnings
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

import streamckpt
from tests.support import sidecars
from tests.support.forks import CONTEXT

_PATIENCE = 200


def collectives_so_far(groups):
    """How many collectives these process groups have run, as torch counts them."""
    return sum(group._get_sequence_number_for_group() for group in groups)


def _rank(rank, size, port, environment, pipe, work, arguments):
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", streamckpt.CheckpointWarning)
    if size:
        store = dist.TCPStore("127.0.0.1", port, is_master=False)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=datetime.timedelta(seconds=90))
    try:
        with contextlib.ExitStack() as stack:
            if sidecars.EMBEDDED in environment:  # Each rank is a node of its own.
                os.environ["STREAMCKPT_DAEMON"] = stack.enter_context(sidecars.embedded())
            outcome = (work(*arguments), None)
    except BaseException:
        outcome = (None, traceback.format_exc())
    buffer = io.BytesIO()
    torch.save(outcome, buffer)
    pipe.send_bytes(buffer.getvalue())
    pipe.recv()  # A rank that left early would break the collectives that others are still finishing.
    os._exit(0)


def on_ranks(size, work, *arguments):
    """Returns what `work` returns on each rank, or the exit code of one that died. Size 0 is a lone process."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    processes, results = {}, {}
    try:
        for rank in range(size or 1):
            ours, theirs = CONTEXT.Pipe()
            processes[ours] = CONTEXT.Process(
                target=_rank, args=(rank, size, port, dict(os.environ), theirs, work, arguments)
            )
            processes[ours].start()
            theirs.close()
        while len(results) < len(processes):
            ready = wait([pipe for pipe in processes if pipe not in results], _PATIENCE)
            assert ready, "the ranks hang"
            for pipe in ready:
                try:
                    results[pipe], error = torch.load(io.BytesIO(pipe.recv_bytes()), weights_only=False)
                    assert error is None, f"rank {list(processes).index(pipe)} failed:\n{error}"
                except EOFError:
                    processes[pipe].join()
                    results[pipe] = Died(processes[pipe].exitcode)
        return [results[pipe] for pipe in processes]
    finally:
        for process in processes.values():
            process.kill()
            process.join()
        del store


class Died(int):
    """An exit code."""


def passes_on_ranks(size, work, *arguments):
    """For a `work` that asserts for itself."""
    results = on_ranks(size, work, *arguments)
    assert not any(isinstance(result, Died) for result in results), results
    return results


def use_gpus(folder):
    """On a rank: takes a GPU, and trades gloo for NCCL if there is one for each rank."""
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.cuda.set_device(rank % torch.cuda.device_count())
    if size <= torch.cuda.device_count():
        dist.barrier()
        dist.destroy_process_group()
        os.environ["NCCL_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("nccl", init_method=f"file://{folder}/nccl", rank=rank, world_size=size)


def run_script(code, *arguments):
    """In a new interpreter, for what happens at import and at exit."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=_PATIENCE, cwd=Path(__file__).parents[2])
