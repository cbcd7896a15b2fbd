"""Who reads what in a shared load, for any wants and for many ranks."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench import llama
from streamckpt.engine.commit.coordinator import commit
from streamckpt.engine.commit.task import CommitTask
from streamckpt.engine.host.runtime import Runtime
from streamckpt.engine.write import world_plan
from streamckpt.format.records import Attempt, receipt_name
from streamckpt.state.restore.sharing_plan import form_teams, plan_fetches, publish

CHUNK = 900_000


def _bounds_of(chunks):
    """`chunks` are (file, index) pairs."""
    bounds = {}
    for file, index in sorted(chunks):
        bounds.setdefault(file, []).append((index * CHUNK, (index + 1) * CHUNK))
    return bounds


@given(st.lists(st.sets(st.tuples(st.sampled_from("ab"), st.integers(0, 24))), min_size=2, max_size=6))
def test_a_team_reads_each_chunk_once_and_each_member_gets_just_what_it_wants(wants):
    published = [publish(_bounds_of(chunks), len(wants)) for chunks in wants]
    read = Counter()
    got = [Counter() for _ in wants]
    for seat, chunks in enumerate(wants):
        for fetch in plan_fetches(_bounds_of(chunks), published, seat):
            fetched = [(fetch.key, start // CHUNK) for start in fetch.bounds[:-1]]
            read.update(fetched)
            for each in (seat, *fetch.recipients):
                got[each].update(fetched)
    assert read == Counter(set().union(*wants))
    assert got == [Counter(chunks) for chunks in wants]


def test_a_thousand_replicas_form_teams_of_64():
    team_of = form_teams([publish({"a": [(0, 1 << 30)]}, 1000)] * 1000)
    assert Counter(map(len, team_of.values())) == {64: 960, 40: 40}


def test_a_little_in_common_makes_no_team():
    neighbours = [{"a": [(rank * 100 * CHUNK, (rank * 100 + 102) * CHUNK)]} for rank in range(8)]
    assert form_teams([publish(bounds, 8) for bounds in neighbours]) == {}
    assert form_teams([publish({"a": [(0, CHUNK)]}, 2)] * 2) == {}
    assert form_teams([b"", b""]) == {}


@pytest.mark.slow
def test_hsdp_on_1024_ranks_reads_the_checkpoint_once(run):
    attempt = Attempt(1, 1, 1)
    holdings, values = llama.holdings_of("HSDP", 1024, 1)
    agreed = world_plan.plan_world(holdings)
    (run / attempt.path).mkdir(parents=True)
    for rank in range(1024):
        receipt = llama.receipt_of(agreed, values, rank)
        (run / attempt.path / receipt_name(rank)).write_bytes(llama.sealed(receipt, attempt, rank))
    with Runtime(run, None) as runtime:
        runtime.run(commit(runtime.storage, CommitTask(attempt, llama.TOKEN, None, 1024, agreed.catalog, [])))
        found = llama.shared_load(runtime, attempt.step_folder, "HSDP", 1024)
    assert found.wanted_bytes >= 8 * found.stored_bytes
    assert found.stored_bytes <= sum(found.read_by_rank) < 1.01 * found.stored_bytes
    assert found.largest_team == 8
