"""Damaged bytes never load."""

import random
import shutil

import pytest
import torch
from torch import nn

import streamckpt
from streamckpt import Checkpointer, CorruptCheckpointError
from tests.support.compare import assert_same, counting, files_of
from tests.support.faults import flip
from tests.support.formats import make_newer, read_json, write_json

pytestmark = pytest.mark.usefixtures("mode")


def version(number):
    """A state that differs for each `number`. Its text is too long to be stored in meta.json."""
    torch.manual_seed(number)
    return {"weights": torch.randn(2000), "small": counting(3, start=number), "text": str(number) * 2000}


@pytest.fixture
def step(run):
    """Saves steps 1 and 2, and returns the folder of step 2."""
    for number in (1, 2):
        streamckpt.save(run, version(number), number)
    return run / "step-00000002"


def test_any_flip_or_cut_is_found_or_harmless(run, step):
    chance = random.Random(0)
    found = 0
    for path in sorted(path for path in step.rglob("*") if path.is_file()):
        good = path.read_bytes()
        for offset in [*range(0, 120, 7), *chance.sample(range(len(good)), 30)]:
            if offset % 3 == 0:
                path.write_bytes(good[:offset])
            else:
                flip(path, offset, 1 << chance.randrange(8))
            try:
                assert_same(streamckpt.load(run).state, version(2))
            except (CorruptCheckpointError, streamckpt.FormatVersionError) as error:
                assert path.name in str(error)
                found += 1
            path.write_bytes(good)
    assert found > 135


@pytest.mark.parametrize(
    "harm",
    [lambda path: flip(path, 900), lambda path: path.unlink(), lambda path: path.write_bytes(b"")],
    ids=["flip", "unlink", "empty"],
)
def test_verify_names_the_file_and_the_entry(run, step, harm):
    (data,) = step.glob("*/*.data")
    harm(data)
    with pytest.raises(CorruptCheckpointError, match=f"{data.name} is damaged where it holds weights"):
        streamckpt.verify(run)
    assert streamckpt.verify(run, 1).step == 1


def test_a_receipt_from_another_checkpoint_is_not_taken(run, step):
    shutil.copy(next(run.glob("step-00000001/*/rank-00000.json")), next(step.glob("*/rank-00000.json")))
    with pytest.raises(CorruptCheckpointError, match="not the receipt that meta.json names"):
        streamckpt.load(run)


def test_after_a_partial_restore_saving_is_refused_until_one_succeeds(run, tmp_path):
    model = nn.Linear(1024, 1024)
    for number in (1, 2):
        streamckpt.save(run, {"model": model}, number)
    flip(next(run.glob("step-00000002/*/*.data")), 2_000_000)
    with Checkpointer(run, {"model": model}) as ckpt:
        with pytest.raises(CorruptCheckpointError, match="partly restored"):
            ckpt.resume(2)
        for save in (lambda: ckpt.save(3), lambda: streamckpt.save(tmp_path / "b", {"net": nn.DataParallel(model)})):
            with pytest.raises(streamckpt.UsageError, match="left partly restored"):
                save()
        assert ckpt.resume(1) == 1
        ckpt.save(3)
    assert streamckpt.verify(run).step == 3


def grow(path):
    """Makes a file 1 TiB long, without filling the disk."""
    with path.open("r+b") as file:
        file.truncate(1 << 40)


@pytest.mark.parametrize(
    ("harm", "kind", "message"),
    [
        (lambda path: flip(path, 200), CorruptCheckpointError, "meta.json is damaged"),
        (lambda path: flip(path, -9), CorruptCheckpointError, "checksum does not match"),
        (lambda path: path.write_bytes(b"{" * (3 << 20)), CorruptCheckpointError, "longer than"),
        (grow, CorruptCheckpointError, "larger than"),
        (lambda path: flip(path, path.read_bytes().index(b'2,"body_size'), 1), CorruptCheckpointError, "checksum"),
        (make_newer, streamckpt.FormatVersionError, "format 3, and this streamckpt reads up to format 2.\nUpgrade"),
    ],
    ids=["head", "body", "endless line", "oversized", "version", "newer"],
)
def test_a_bad_meta_file_is_an_error_and_no_older_step_passes_for_it(run, step, harm, kind, message):
    harm(step / "meta.json")
    state = version(0)
    before = files_of(run / "step-00000001")
    for call in (lambda: streamckpt.load(run, state), lambda: streamckpt.verify(run)):
        with pytest.raises(kind, match=message):
            call()
    # Unless it is given the step, `resume` passes over a damaged checkpoint, but never over one that is too new.
    wanted_step = None if kind is streamckpt.FormatVersionError else 2
    with Checkpointer(run, state) as ckpt, pytest.raises(kind, match=message):
        ckpt.resume(wanted_step)
    assert_same(state, version(0))
    assert files_of(run / "step-00000001") == before
    assert streamckpt.load(run, state, 1).step == 1


def test_a_declared_size_over_the_limit_is_not_read(run, step, monkeypatch):
    monkeypatch.setattr("streamckpt.engine.run.metadata_io.MAX_META_BYTES", 500)
    with pytest.raises(CorruptCheckpointError, match="larger than the limit of 500 B"):
        streamckpt.load(step)


def test_damage_to_an_older_step_does_not_block_the_run(run, step):
    flip(run / "step-00000001/meta.json", 100)
    assert streamckpt.load(run).step == 2
    with pytest.warns(streamckpt.CheckpointWarning, match="Step 1 is not listed"):
        assert [each.step for each in streamckpt.checkpoints(run)] == [2]


def put_at(items, index, value):
    """An assignment that a lambda can make."""
    items[index] = value


def entries(meta):
    return meta["catalog"]["entries"]


# Each edits the body of a meta.json or of its receipt, in place.
NONSENSE = {
    "a file above the run": lambda meta, receipt: put_at(receipt["files"][0], 0, "../../outside.data"),
    "a file with an absolute path": lambda meta, receipt: put_at(receipt["files"][0], 0, "/outside.data"),
    "a huge chunk": lambda meta, receipt: put_at(receipt["chunks"][0], 0, 1 << 40),
    "a chunk in no file": lambda meta, receipt: put_at(receipt["chunks"][0], 2, 9),
    "a missing piece": lambda meta, receipt: receipt["pieces"].pop(),
    "a piece of no box": lambda meta, receipt: put_at(receipt["pieces"][0], 1, 99),
    "a shifted box": lambda meta, receipt: put_at(receipt["boxes"][0][0], 0, 1),
    "a missing value": lambda meta, receipt: receipt["values"].clear(),
    "a size beyond 64 bits": lambda meta, receipt: entries(meta)[0].update(shape=[1 << 40, 1 << 40]),
    "a huge shape": lambda meta, receipt: entries(meta)[0].update(shape=[1 << 40]),
    "a negative shape": lambda meta, receipt: entries(meta)[0].update(shape=[-1]),
    "an unknown dtype": lambda meta, receipt: entries(meta)[0].update(dtype="load"),
    "an unknown set of ranks": lambda meta, receipt: entries(meta)[0].update(ranks=7),
    "an unknown sharding": lambda meta, receipt: entries(meta)[0].update(scope="sharded", sharding=3),
    "a link to itself": lambda meta, receipt: entries(meta).append({"is": "link", "path": ["x"], "target": ["x"]}),
    "an unknown type": lambda meta, receipt: entries(meta).append({"is": "container", "path": ["x"], "type": "eval"}),
    "a huge set of ranks": lambda meta, receipt: meta["catalog"].update(rank_sets=[[[0, 1 << 50]]]),
}


@pytest.mark.parametrize("edit", NONSENSE.values(), ids=NONSENSE)
def test_nonsense_under_valid_checksums_gives_only_our_errors(run, step, edit):
    (path,) = step.glob("*/rank-00000.json")
    meta = read_json(step / "meta.json")
    receipt = read_json(path)
    edit(meta["body"], receipt["body"])
    meta["body"]["receipts"] = [write_json(path, receipt["head"], receipt["body"])]
    write_json(step / "meta.json", meta["head"], meta["body"])
    with pytest.raises((CorruptCheckpointError, streamckpt.HostMemoryError)):
        streamckpt.load(run)


def test_the_editor_above_writes_files_that_load(run, step):
    meta = read_json(step / "meta.json")
    write_json(step / "meta.json", meta["head"], meta["body"])
    assert_same(streamckpt.load(run).state, version(2))
    write_json(step / "meta.json", meta["head"], '{"values":{"0":' + "[" * 100_000)
    with pytest.raises(CorruptCheckpointError, match="malformed"):
        streamckpt.load(run)


def test_restoring_another_part_does_not_mend_a_half_restored_one(run):
    state = {"model": torch.nn.Linear(3, 3), "count": 1}
    for step in (1, 2):
        streamckpt.save(run, state, step)
    flip(next(run.glob("step-00000002/*/*.data")), 0)
    with pytest.raises(CorruptCheckpointError, match="partly restored"):
        streamckpt.load(run, state)
    streamckpt.load(run, state, 1, only="count")
    with pytest.raises(streamckpt.UsageError, match="partly restored"):
        streamckpt.save(run, state, 3)
    streamckpt.load(run, state, 1)
    streamckpt.save(run, state, 3)


@pytest.mark.parametrize("value", [{"ZoneInfo": "Moon/Base"}, {"torch.dtype": "float3"}], ids=str)
def test_a_value_that_this_machine_lacks_is_no_damage_to_fall_back_from(run, value):
    for step in (1, 2):
        streamckpt.save(run, {"value": step}, step)
    path = run / "step-00000002/meta.json"
    meta = read_json(path)
    meta["body"]["values"]["0"] = value
    write_json(path, meta["head"], meta["body"])
    with Checkpointer(run, {"value": 0}) as ckpt, pytest.raises(streamckpt.UnsupportedValueError, match="lacks"):
        ckpt.resume()
