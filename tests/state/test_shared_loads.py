"""Ranks that want the same bytes read them from S3 once, and fail or fall back together."""

import asyncio
import contextlib
import gc
import logging
import os
import signal
import threading
import tracemalloc
from unittest import mock

import fsspec
import pytest
import torch
import torch.distributed as dist

import streamckpt
from streamckpt import Checkpointer, Layout
from streamckpt.state.collective.channel import Channel
from streamckpt.state.collective.team import Team, TeamLostError
from streamckpt.state.restore import sharing_plan, team_read
from streamckpt.state.restore.targets import Targets
from streamckpt.storage import Storage
from tests.support import s3server
from tests.support.compare import assert_same
from tests.support.faults import data_reads
from tests.support.proxy import proxy
from tests.support.ranks import on_ranks, passes_on_ranks
from tests.support.runs import files, noise

MIB = 1 << 20
SHAPE = (2048, 1024)  # 8 MiB of int32.
NAMES = "abcd"


def _saved(seed=0, names=NAMES):
    return {name: noise(seed + ord(name), SHAPE[0] * SHAPE[1]).view(SHAPE) for name in names}


def _blank(names=NAMES):
    return {name: torch.zeros(SHAPE, dtype=torch.int32) for name in names}


def _data_files(url):
    return {name: size for name, size in files(url).items() if name.endswith(".data")}


def _stored_bytes(url):
    return sum(_data_files(url).values())


@pytest.fixture
def url(s3_run):
    streamckpt.save(s3_run, _saved(), step=1)
    return s3_run


@contextlib.contextmanager
def _before_data_reads(hook):
    """Awaits `hook()` before each read of a data file."""
    real = Storage.read_block

    async def read_block(self, key, start, stop):
        if key.endswith(".data"):
            await hook()
        return await real(self, key, start, stop)

    with mock.patch.object(Storage, "read_block", read_block):
        yield


def _loads(url, names=NAMES, **options):
    """Returns how many bytes of data this rank has read."""
    state = _blank(names)
    with data_reads() as sizes:
        streamckpt.load(url, state, **options)
    assert_same(state, _saved(names=names))
    return sum(sizes)


def _loads_through(url, options):
    return _loads(url, storage_options=options)


def test_replicas_read_each_byte_once_and_each_reads_its_part(url, s3_server):
    served = []

    def count(method, path, headers):
        if path.endswith(".data"):
            first, last = map(int, headers["Range"].removeprefix("bytes=").split("-"))
            served.append(last + 1 - first)

    with proxy(s3_server, count) as options:
        by_rank = passes_on_ranks(4, _loads_through, url, options)
    assert sum(served) == sum(by_rank) == _stored_bytes(url)
    assert all(6 * MIB < size < 12 * MIB for size in by_rank)


def test_each_rank_reads_a_local_folder_itself(run):
    streamckpt.save(run, _saved())
    assert passes_on_ranks(2, _loads, run) == [_stored_bytes(run)] * 2


def _loads_alone(url):
    return _loads(url, group="local") if dist.get_rank() == 0 else streamckpt.load(url, only="a").step


def test_a_rank_that_acts_alone_waits_for_no_other(url):
    assert passes_on_ranks(2, _loads_alone, url) == [_stored_bytes(url), 1]


def _loads_in_pairs(url):
    pairs = [dist.new_group(members) for members in ([0, 2], [1, 3])]
    return _loads(url, group=pairs[dist.get_rank() % 2])


def test_each_process_group_shares_by_itself(url):
    assert sum(passes_on_ranks(4, _loads_in_pairs, url)) == 2 * _stored_bytes(url)


def _loads_by_its_own_url(urls):
    return _loads(urls[dist.get_rank()])


def test_a_rank_with_a_local_copy_stays_in_step_with_those_that_share(url, run):
    for name in files(url):
        (run / name).parent.mkdir(parents=True, exist_ok=True)
        with fsspec.open(f"{url}/{name}") as file:
            (run / name).write_bytes(file.read())
    local, *remote = passes_on_ranks(3, _loads_by_its_own_url, [run, url, url])
    assert local == sum(remote) == _stored_bytes(url)


def _loads_boxes(url, cuts):
    """`cuts` are (dim, index, parts), by rank. Returns the bytes read, the teams and the count of exchanges."""
    dim, index, parts = cuts[dist.get_rank()]
    expected = {name: tensor.chunk(parts, dim)[index] for name, tensor in _saved().items()}
    state = {name: torch.zeros(tensor.shape, dtype=tensor.dtype) for name, tensor in expected.items()}
    layouts = dict.fromkeys(state, Layout(SHAPE).split(dim, index, parts))
    with (
        data_reads() as sizes,
        mock.patch.object(Team, "connect", autospec=True, side_effect=Team.connect) as connect,
        mock.patch.object(Channel, "exchange", autospec=True, side_effect=Channel.exchange) as exchange,
    ):
        streamckpt.load(url, state, layouts=layouts)
    assert_same(state, expected)
    return sum(sizes), [list(call.args[0].members) for call in connect.call_args_list], exchange.call_count


@pytest.mark.parametrize(
    ("cuts", "teams"),
    [
        ([(1, 0, 3), (1, 1, 3), (1, 2, 3)], [[[0, 1, 2]]] * 3),
        ([(0, 0, 2), (0, 1, 2)] * 2, [[[0, 2]], [[1, 3]]] * 2),
        ([(0, 0, 1), (0, 0, 4), (0, 3, 4)], [[[0, 1, 2]]] * 3),
        ([(0, 0, 2), (0, 0, 2), (0, 1, 2)], [[[0, 1]], [[0, 1]], []]),
    ],
    ids=["rows to columns", "HSDP", "one wants all", "one shares nothing"],
)
def test_ranks_connect_only_to_those_that_want_the_same_bytes(url, cuts, teams):
    sizes, connected, _ = zip(*passes_on_ranks(len(cuts), _loads_boxes, url, cuts), strict=True)
    assert sum(sizes) == _stored_bytes(url)
    assert list(connected) == teams


def test_ranks_with_nothing_in_common_make_no_connection_and_one_more_exchange(url):
    sizes, connected, exchanges = zip(*passes_on_ranks(2, _loads_boxes, url, [(0, 0, 2), (0, 1, 2)]), strict=True)
    assert sum(sizes) == _stored_bytes(url)
    assert connected == ([], [])
    assert exchanges == (6, 6)  # Open, locate, bind, publish, fill and apply.


def _loads_its_own_choice(url):
    names = ["abc", "bcd", "d"][dist.get_rank()]
    return _loads(url, names, only=list(names))


def test_ranks_that_choose_different_entries_share_the_common_ones(url):
    assert sum(passes_on_ranks(3, _loads_its_own_choice, url)) == _stored_bytes(url)


def _loads_twins(url):
    state = _blank("abc")
    with data_reads() as sizes:
        streamckpt.load(url, state)
    assert_same(state, dict.fromkeys("abc", _saved()["a"]))
    return sum(sizes)


def test_a_chunk_that_an_incremental_checkpoint_names_twice_is_read_once(s3_run):
    state = _saved(names="abc")
    with Checkpointer(s3_run, state, incremental=True) as ckpt:
        ckpt.save(1).wait()
        state["b"].copy_(state["a"])
        state["c"].copy_(state["a"])
        ckpt.save(2)
    assert _stored_bytes(s3_run) < 25 * MIB
    assert sum(passes_on_ranks(2, _loads_twins, s3_run)) < 9 * MIB


def _loads_within_limits(url):
    with (
        mock.patch.object(sharing_plan, "MAX_TEAM_SIZE", 2),
        mock.patch.object(team_read, "_ROUND_BYTES", 1),
    ):
        return _loads(url)


def test_more_replicas_than_a_team_holds_read_one_copy_a_team(url):
    assert sum(passes_on_ranks(4, _loads_within_limits, url)) == 2 * _stored_bytes(url)


def _loads_with_few_intervals(url):
    with mock.patch.object(sharing_plan, "_MAX_INTERVALS", 2):
        return _loads(url, "ac", only=["a", "c"])


def test_intervals_beyond_the_limit_are_read_by_each_rank_itself(url):
    assert sum(passes_on_ranks(2, _loads_with_few_intervals, url)) == pytest.approx(3 * 8 * MIB, rel=0.05)


class _Growing(torch.nn.Module):
    """Its buffer takes the size of the one that is loaded, so a restore gives it a trial first."""

    def __init__(self, count):
        super().__init__()
        self.register_buffer("table", noise(1, count))

    def _load_from_state_dict(self, state_dict, prefix, *arguments):
        self.table = torch.empty_like(state_dict[f"{prefix}table"])
        super()._load_from_state_dict(state_dict, prefix, *arguments)


def _loads_after_a_trial(url):
    state = _blank() | {"model": _Growing(2 * MIB if dist.get_rank() == 0 else 5)}
    restored = streamckpt.load(url, state)
    assert_same(state.pop("model").table, noise(1, 2 * MIB))
    assert_same(state, _saved())
    return restored.attached


def test_a_trial_on_some_ranks_and_attachments_keep_the_ranks_in_step(s3_run):
    streamckpt.save(s3_run, _saved() | {"model": _Growing(2 * MIB)}, attach={"config": {"width": 3}})
    assert passes_on_ranks(3, _loads_after_a_trial, s3_run) == [{"config": {"width": 3}}] * 3


def _peak_of_a_load(url):
    """Returns the most that was held of what came from storage or went out, and the largest round that came in."""
    os.environ["STREAMCKPT_READS"] = "2"
    state = {"a": torch.zeros(48 * MIB, dtype=torch.int32)}
    round_sizes = []
    real = Team.deal

    def deal(self, messages):
        received = real(self, messages)
        round_sizes.append(sum(map(len, received)))
        return received

    streamckpt.checkpoints(url)  # The S3 client's tables are loaded once.
    with mock.patch.object(Team, "deal", deal):
        gc.disable()  # The window must not depend on the collector.
        tracemalloc.start()
        streamckpt.load(url, state)
    return tracemalloc.get_traced_memory()[1], max(round_sizes)


@pytest.mark.slow
def test_a_large_state_passes_through_a_small_window(s3_run):
    streamckpt.save(s3_run, {"a": noise(1, 48 * MIB)})
    for peak, largest_round in passes_on_ranks(2, _peak_of_a_load, s3_run):
        assert peak < 70 * MIB  # Of 192 MiB, of which this rank reads half.
        assert largest_round < 8.1 * MIB


def _loads_once_all_its_reads_have_begun(url):
    begun = []
    all_have_begun = asyncio.Event()

    async def hold():
        begun.append(None)
        if len(begun) == 2:
            all_have_begun.set()
        await all_have_begun.wait()

    with _before_data_reads(hold):
        return _loads(url, timeout=20)


def test_a_rank_has_several_reads_under_way(url):
    assert sum(passes_on_ranks(2, _loads_once_all_its_reads_have_begun, url)) == _stored_bytes(url)


def _loads_slowly_on_one_rank(url):
    async def dawdle():
        if dist.get_rank() == 1:
            await asyncio.sleep(6)

    with _before_data_reads(dawdle):
        return _loads(url, timeout=3)


@pytest.mark.slow
def test_a_rank_that_reads_for_longer_than_the_timeout_is_not_given_up(url):
    assert sum(passes_on_ranks(2, _loads_slowly_on_one_rank, url)) == _stored_bytes(url)


def _spoil(server, url, how, step=1):
    name = max((name for name in _data_files(url) if f"step-{step:08d}" in name), key=_data_files(url).get)
    place = {"Bucket": s3server.BUCKET, "Key": f"{url}/{name}".removeprefix(f"s3://{s3server.BUCKET}/")}
    data = bytearray(server.client.get_object(**place)["Body"].read())
    if how == "missing":
        server.client.delete_object(**place)
    elif how == "short":
        server.client.put_object(**place, Body=bytes(data[:-1000]))
    else:
        data[len(data) // 2] ^= 1
        server.client.put_object(**place, Body=bytes(data))


def _failure_of(url, options=None):
    """The error of a load. The ranks must still be in step after it."""
    with pytest.raises(streamckpt.CheckpointError) as caught:
        streamckpt.load(url, _blank(), storage_options=options)
    if dist.is_initialized():
        assert streamckpt.full_state_dict(torch.nn.Identity()) == {}
    assert "partly restored" in caught.value.remedy
    return type(caught.value), caught.value.reason


@pytest.mark.parametrize("how", ["flipped", "short", "missing"])
def test_all_ranks_raise_the_damage_that_a_lone_process_does(url, s3_server, how):
    _spoil(s3_server, url, how)
    _, expected = _failure_of(url)
    for kind, reason in passes_on_ranks(3, _failure_of, url):
        assert kind is streamckpt.CorruptCheckpointError
        if how == "missing":  # The error names the tensor of whichever read came first.
            assert reason.startswith(expected.partition(" holds ")[0]) and reason.endswith("the file is missing.")
        else:
            assert reason == expected


def _resumes(url):
    state = _blank()
    warns = pytest.warns(streamckpt.CheckpointWarning, match="a later one is damaged")
    with data_reads() as sizes, Checkpointer(url, state) as ckpt, warns:
        step = ckpt.resume()
    assert_same(state, _saved())
    return step, sum(sizes)


@pytest.mark.slow
def test_a_resume_falls_back_on_all_ranks_and_shares_again(s3_run, s3_server):
    state = _saved()
    with Checkpointer(s3_run, state) as ckpt:
        ckpt.save(1).wait()
        state.update(_saved(seed=100))
        ckpt.save(2)
    _spoil(s3_server, s3_run, "flipped", step=2)
    resumed_steps, sizes = zip(*passes_on_ranks(3, _resumes, s3_run), strict=True)
    assert resumed_steps == (1, 1, 1)
    assert sum(sizes) <= _stored_bytes(s3_run)


def _failure_with_options_by_rank(url, options):
    return _failure_of(url, options[dist.get_rank()])


def test_one_ranks_storage_error_is_raised_on_all_and_is_not_called_damage(url, s3_server):
    with proxy(s3_server, lambda method, path, headers: "deny" if path.endswith(".data") else None) as denied:
        failures = passes_on_ranks(3, _failure_with_options_by_rank, url, [None, denied, None])
    assert [kind for kind, _ in failures] == [streamckpt.StorageAccessError] * 3


def test_a_checkpoint_that_is_pruned_meanwhile_is_not_called_damaged(url, s3_server):
    prefix = url.removeprefix(f"s3://{s3server.BUCKET}/")
    names = [name for name in files(url) if name.startswith("step-")]
    lock = threading.Lock()

    def prune_at_the_first_read(method, path, headers):
        with lock:
            while names and path.endswith(".data"):
                s3_server.client.delete_object(Bucket=s3server.BUCKET, Key=f"{prefix}/{names.pop()}")

    with proxy(s3_server, prune_at_the_first_read) as options:
        for kind, reason in passes_on_ranks(3, _failure_of, url, options):
            assert kind is streamckpt.CheckpointNotFoundError
            assert "was removed while it was being read" in reason


def _fails_on_one_rank(url, where):
    owner, name = {"before the read": (Targets, "fill"), "while unpacking": (team_read, "unpack_range")}[where]
    with contextlib.ExitStack() as stack:
        if dist.get_rank() == 1:
            stack.enter_context(mock.patch.object(owner, name, side_effect=RuntimeError("out of luck")))
        failure = _failure_of(url)
    return failure, _loads(url)


@pytest.mark.parametrize("where", ["before the read", "while unpacking"])
def test_any_error_of_one_rank_reaches_all_and_the_next_load_works(url, where):
    failures, sizes = zip(*passes_on_ranks(3, _fails_on_one_rank, url, where), strict=True)
    assert failures == ((streamckpt.CheckpointError, "RuntimeError: out of luck"),) * 3
    assert sum(sizes) == _stored_bytes(url)


def _gets_a_signal_while_reading(url, number):
    async def signal_one_rank():
        if dist.get_rank() == 2:
            if not sent:
                sent.append(os.kill(os.getpid(), number))
            await asyncio.Event().wait()

    sent = []
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with _before_data_reads(signal_one_rank), pytest.raises(streamckpt.CheckpointTimeoutError) as caught:
            streamckpt.load(url, _blank(), timeout=600)
    except KeyboardInterrupt:
        os._exit(130)
    return caught.value.reason


@pytest.mark.slow
@pytest.mark.parametrize(("number", "code"), [(signal.SIGKILL, -signal.SIGKILL), (signal.SIGINT, 130)])
def test_a_rank_that_is_killed_or_interrupted_is_named_long_before_the_timeout(url, number, code):
    reasons = on_ranks(4, _gets_a_signal_while_reading, url, number)
    assert reasons.pop(2) == code
    assert all("but rank 2 did not answer" in reason for reason in reasons), reasons


def _freezes_while_reading(url):
    pids = [None] * 3
    dist.all_gather_object(pids, os.getpid())

    async def freeze_one_rank():
        if dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGSTOP)

    with _before_data_reads(freeze_one_rank), pytest.raises(streamckpt.CheckpointTimeoutError) as caught:
        streamckpt.load(url, _blank(), timeout=4)
    if dist.get_rank() == 0:
        os.kill(pids[1], signal.SIGKILL)
    return caught.value.reason


@pytest.mark.slow
def test_a_frozen_rank_is_named(url):
    first, _, last = on_ranks(3, _freezes_while_reading, url)
    assert "rank 1 did not arrive" in first and "rank 1 did not arrive" in last


def _loads_though_one_cannot_connect(url):
    with contextlib.ExitStack() as stack:
        if dist.get_rank() == 1:
            stack.enter_context(mock.patch.object(Team, "connect", side_effect=TeamLostError("no route")))
        with mock.patch("streamckpt.state.collective.team._LONGEST_CONNECT_SECONDS", 1):
            return _loads(url)


def test_a_team_that_cannot_connect_reads_from_storage(url):
    assert passes_on_ranks(3, _loads_though_one_cannot_connect, url) == [_stored_bytes(url)] * 3


def _loads_despite(url, trouble):
    real_deal = Team.deal
    warnings = []
    logging.getLogger("streamckpt").addFilter(lambda record: warnings.append(record.getMessage()))

    def garble(self, messages):
        received = real_deal(self, messages)
        for message in received:
            if len(message) > MIB:
                message[-100] ^= 1
        return received

    def hang_up(self, messages):
        self._group = mock.Mock(**{"alltoall_base.side_effect": RuntimeError("connection reset")})
        return real_deal(self, messages)

    with contextlib.ExitStack() as stack:
        if dist.get_rank() == 1:
            stack.enter_context(mock.patch.object(Team, "deal", {"garbled": garble, "cut": hang_up}[trouble]))
        return _loads(url), any("the rest is read from storage" in warning for warning in warnings)


@pytest.mark.parametrize("trouble", ["garbled", "cut"])
def test_what_the_network_spoils_is_read_from_storage(url, trouble):
    sizes, have_warned = zip(*passes_on_ranks(3, _loads_despite, url, trouble), strict=True)
    assert sum(sizes) > _stored_bytes(url)
    assert have_warned == (trouble == "cut",) * 3


def _saves_or_resumes(url, sockets, saving):
    state = {"model": torch.nn.ParameterDict()}
    for name, tensor in (_saved() if saving else _blank()).items():
        state["model"][name] = torch.nn.Parameter(tensor, requires_grad=False)
    with data_reads() as sizes, Checkpointer(url, state, daemon=sockets[dist.get_rank()]) as ckpt:
        if saving:
            ckpt.save(1)
        else:
            ckpt.resume()
    assert_same({name: tensor.data for name, tensor in state["model"].items()}, _saved())
    return sum(sizes)


@pytest.mark.slow
def test_what_a_sidecar_has_kept_is_not_read_and_the_rest_is_read_once(s3_run, new_sidecar):
    first, second = (new_sidecar().start().socket for _ in range(2))
    sockets = [first, first, second, second]
    passes_on_ranks(4, _saves_or_resumes, s3_run, sockets, True)
    # Each node has kept the half that it wrote, and its two ranks read the other half between them.
    sizes = passes_on_ranks(4, _saves_or_resumes, s3_run, sockets, False)
    assert sum(sizes) == _stored_bytes(s3_run)
    assert sum(sizes[:2]) == pytest.approx(sum(sizes[2:]), rel=0.01)
