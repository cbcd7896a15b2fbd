"""What a save costs training on a GPU: no wait on the host, few operations, and a stall that is told."""

import contextlib
import logging
import os
import re
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import streamckpt
from streamckpt import Checkpointer
from streamckpt.engine.host import arena, cpu
from streamckpt.state.tensors import device as device_module
from streamckpt.state.tensors import pinning
from tests.support import simulated_cuda
from tests.support.compare import assert_same, counting
from tests.support.faults import data_reads
from tests.support.ranks import passes_on_ranks
from tests.support.sidecars import until
from tests.support.slots import only_slot


@contextlib.contextmanager
def no_synchronizing():
    """Makes it an error for the host to wait for the device."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def mixed_state():
    """Returns a state and a loss, with all that could make a save wait for the device."""
    model = nn.Sequential(nn.Conv2d(64, 64, 3), nn.BatchNorm2d(64)).cuda().to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), lr=torch.tensor(0.01, device="cuda"), fused=True)
    scaler = torch.amp.GradScaler(init_scale=512.0, growth_interval=5)
    loss = model(torch.rand(2, 64, 5, 5, device="cuda")).square().mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    return {"model": model, "optim": optimizer, "scaler": scaler}, loss


def test_save_never_waits_for_the_device(run, gpu, mode):
    state, loss = mixed_state()
    dtypes = (torch.bfloat16, torch.float64, torch.int8, torch.bool)
    metrics = {"loss": loss, "epoch": 3}
    for dtype in dtypes:
        metrics[str(dtype)] = counting(4, dtype=dtype, start=7).cuda()[
            1::4
        ]  # One element, with an offset and a stride.
    expected = {name: value.item() if torch.is_tensor(value) else value for name, value in metrics.items()}
    scaler = state["scaler"].state_dict()
    with Checkpointer(run, state) as ckpt:
        with no_synchronizing():
            ckpt.maybe_save(0, metrics)
            ckpt.save(1, metrics)
        ckpt.wait()
        torch.cuda._sleep(4_000_000_000)
        busy = torch.cuda.current_stream().record_event()
        with no_synchronizing():
            ckpt.save(2, metrics)
            loss.detach().zero_()
            state["scaler"].step(state["optim"])
            state["scaler"].update()
        assert gpu or not busy.query()
    assert_same(streamckpt.checkpoints(run)[-1].metrics, expected)
    assert_same(streamckpt.load(run).state["scaler"], scaler)


def test_a_reported_metric_is_stored_as_it_was_without_a_wait(run, gpu):
    loss = torch.zeros((), device="cuda")
    with Checkpointer(run, {}, every=2, keep_best=("loss", "max")) as ckpt:
        with no_synchronizing():
            for _ in ckpt.steps(2):
                ckpt.report({"loss": loss.add_(1)})
                loss.add_(10)
        ckpt.wait()
    assert [each.metrics for each in streamckpt.checkpoints(run)] == [{"loss": 12.0}]


def _many_replicas(kind, run):
    with simulated_cuda.gpus(kind) as simulation:
        torch.manual_seed(0)
        model = nn.ParameterList(torch.rand(20, 15 + index % 7, device="cuda") for index in range(723))
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for parameter in model:
            parameter.grad = torch.rand_like(parameter)
        optimizer.step()
        with Checkpointer(run, {"model": model, "optim": optimizer}) as ckpt:
            ckpt.save(1).wait()
            torch.cuda._sleep(8_000_000_000)
            busy = torch.cuda.current_stream().record_event()
            with no_synchronizing():
                ckpt.save(2)
            # A real stream would have blocked the host at about 1,000 operations.
            if simulation:
                assert simulation.operations < 2 * 200
            else:
                assert not busy.query()
            ckpt.wait()
            model[700].detach().add_(dist.get_rank())
            with pytest.raises(streamckpt.ReplicaMismatchError, match="model.700 differs"):
                ckpt.save(3).wait()
        return optimizer.state[model[722]]["exp_avg"].cpu()


@pytest.mark.slow
def test_as_many_tensors_and_samples_as_a_70b_llama_has_are_few_operations(run, kind):
    expected = passes_on_ranks(2, _many_replicas, kind, run)[0]
    assert_same(streamckpt.load(run).state["optim"]["state"][722]["exp_avg"], expected)


def test_a_full_gpu_costs_a_warning_and_no_checkpoint(run, gpu, monkeypatch):
    def refuse(self, size):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(device_module.Cuda, "allocate", refuse)
    state = {"small": [counting(5, index).cuda() for index in range(9)], "turned": counting(30, 20).cuda().t()}
    with pytest.warns(streamckpt.CheckpointWarning, match="no 16.8 MB free"):
        streamckpt.save(run, state)
    assert_same(streamckpt.load(run).state, state)


def marker():
    """Records a timed event on the compute stream."""
    return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))


@pytest.mark.parametrize("busy", [False, True], ids=["step follows at once", "compute hides the late copy"])
def test_the_stall_of_the_compute_stream_is_told(run, gpu, caplog, busy):
    elements = 1 << 22 if gpu else 1 << 27  # Fewer in a simulation.
    weight = nn.Parameter(torch.zeros(elements, device="cuda"))
    weight.grad = torch.ones_like(weight)
    optimizer = torch.optim.SGD([weight], momentum=0.9)
    optimizer.step()
    state = {"model": nn.ParameterList([weight]), "optim": optimizer}
    after_fences = []
    with Checkpointer(run, state, compression="none") as ckpt, caplog.at_level(logging.INFO, "streamckpt"):
        ckpt.save(1).wait()
        optimizer.register_step_pre_hook(lambda *_: after_fences.append(marker()))  # It runs after our global one.
        torch.cuda._sleep(1_000_000_000)  # So that the host is far ahead, and the stream waits for nothing else.
        before_save = marker()
        handle = ckpt.save(2)
        after_save = marker()
        torch.cuda._sleep(2_000_000_000 if busy else 0)
        before_step = marker()
        optimizer.step()
        handle.wait()
    torch.cuda.synchronize()
    in_save = before_save.elapsed_time(after_save) / 1000
    in_step = before_step.elapsed_time(after_fences[0]) / 1000
    assert (in_step < in_save / 4) == busy
    assert handle.stats.stream_stall_seconds == pytest.approx(in_save + in_step, rel=0.1)
    assert f"on the host and {handle.stats.stream_stall_seconds * 1e3:.0f} ms on the GPU" in caplog.text


def test_a_state_on_the_cpu_has_no_such_stall(run):
    assert streamckpt.save(run, {"a": counting(3)}).stream_stall_seconds is None


@pytest.fixture
def pins(monkeypatch):
    """The size of each call that page-locks memory. None may come from the training thread."""
    calls = []
    pin = device_module.Cuda.pin

    def noted(self, address, size):
        assert threading.current_thread() is not threading.main_thread()
        reason = pin(self, address, size)
        calls.append(size)
        return reason

    monkeypatch.setattr(device_module.Cuda, "pin", noted)
    monkeypatch.setattr(pinning, "SEGMENT", 4 << 20)
    return calls


@pytest.mark.parametrize("every", [None, 100])
def test_the_arena_is_pinned_in_segments_before_the_first_save(run, gpu, pins, every):
    state = {"a": counting(3 << 20).cuda()}
    with Checkpointer(run, state, every=every) as ckpt:
        ckpt.maybe_save(1)
        until(lambda: sum(pins) >= 12 << 20)
        only_slot(ckpt).memory.wait()
        before = list(pins)
        state["best"] = torch.ones((), device="cuda")
        with no_synchronizing():
            ckpt.save(2)
    assert pins == before and max(pins) == 4 << 20
    assert_same(streamckpt.load(run).state, state)


def test_after_a_resume_from_the_sidecar_too_and_its_memory_stays_until_the_first_save(run, gpu, pins, sidecar):
    def retained():
        return sidecar.status()["memory"]["retained_bytes"]

    with Checkpointer(run, {"a": counting(3 << 20).cuda()}, daemon=sidecar.socket) as ckpt:
        ckpt.save(1)
    until(retained)
    for restart in range(2):
        state = {"a": torch.zeros(3 << 20, device="cuda")}
        with data_reads() as sizes, Checkpointer(run, state, every=100, daemon=sidecar.socket) as ckpt:
            assert ckpt.resume() == 1 and sizes == []
            pins.clear()
            ckpt.maybe_save(2)
            until(lambda: sum(pins) >= 12 << 20)
            if restart:
                ckpt.save(2).wait()
                until(lambda: not retained())
    assert_same(streamckpt.load(run, step=2).state["a"], counting(3 << 20))


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_the_pages_are_first_touched_from_the_numa_node_of_the_gpu(run, simulation, tmp_path, monkeypatch):
    near = max(os.sched_getaffinity(0))
    card = tmp_path / "0000:1b:00.0"
    card.mkdir()
    (card / "local_cpulist").write_text(f"{near},4000-4003\n")
    monkeypatch.setattr(cpu, "PCI_DEVICES", tmp_path)
    touched_from = []
    fault_in = arena.Arena.fault_in

    def noted(*arguments):
        touched_from.append(os.sched_getaffinity(0))
        return fault_in(*arguments)

    monkeypatch.setattr(arena.Arena, "fault_in", staticmethod(noted))
    streamckpt.save(run, {"a": counting(1 << 20).cuda()})
    assert touched_from == [{near}] and len(os.sched_getaffinity(0)) > 1


@pytest.mark.cuda
def test_a_real_arena_lies_on_the_numa_node_of_its_gpu(run):
    near = device_module.device_of(torch.ones(1, device="cuda")).nearby_cores() & os.sched_getaffinity(0)
    nodes = set()
    for core in near:
        for path in Path(f"/sys/devices/system/cpu/cpu{core}").glob("node*"):
            nodes.add(path.name.removeprefix("node"))
    if not nodes or not Path("/proc/self/numa_maps").exists():
        pytest.skip("the system does not say where the GPU is")
    with Checkpointer(run, {"a": torch.ones(1 << 24, device="cuda")}) as ckpt:
        ckpt.save(1).wait()
        address = f"{only_slot(ckpt).arena.memory.ctypes.data:x} "
        (line,) = (each for each in Path("/proc/self/numa_maps").read_text().splitlines() if each.startswith(address))
    pages = {node: int(count) for node, count in re.findall(r"N(\d+)=(\d+)", line)}
    assert sum(pages.get(node, 0) for node in nodes) > 0.99 * sum(pages.values())
