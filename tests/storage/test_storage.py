"""The contract that every backend keeps. A test that uses `any_url` runs on each of them."""

import asyncio
import gc
import os

import pytest
import torch

import streamckpt
from streamckpt.engine.host.runtime import Runtime
from tests.support.compare import assert_same, counting


class BlockingStorage:
    """A `Storage` whose async methods return their results, so that a test needs no event loop."""

    def __init__(self, runtime):
        self._runtime = runtime

    def __getattr__(self, name):
        method = getattr(self._runtime.storage, name)
        return lambda *arguments, **keywords: self._runtime.run(method(*arguments, **keywords))


@pytest.fixture
def storage(any_url):
    with Runtime(any_url, None, timeout=20) as runtime:
        yield BlockingStorage(runtime)


def blocks_of(data, block_size, *, fail=False):
    """A source for `Storage.stream`. With `fail`, it raises after its last block."""

    async def source():
        for start in range(0, len(data), block_size):
            yield memoryview(data)[start : start + block_size]
        if fail:
            raise streamckpt.CheckpointError("halfway")

    return source


def test_a_read_gives_the_part_of_its_range_that_the_file_has(storage):
    data = b"0123456789"
    storage.put("a/b", data)

    for start, stop in [(0, 10), (2, 5), (8, 99), (10, 12), (50, 60), (0, 0), (5, 5)]:
        assert storage.read("a/b", start, stop) == data[start:stop]
    with pytest.raises(streamckpt.CheckpointNotFoundError, match="a/c"):
        storage.read("a/c", 0, 1)


def test_put_replaces_unless_exclusive(storage):
    storage.put("a", b"first", exclusive=True)

    with pytest.raises(streamckpt.CheckpointExistsError):
        storage.put("a", b"second", exclusive=True)
    assert storage.read("a", 0, 9) == b"first"

    storage.put("a", b"3rd")
    assert storage.read("a", 0, 9) == b"3rd"


def test_racing_creators_have_one_winner(disk_or_s3, request):
    if "s3:" in disk_or_s3 and not request.getfixturevalue("s3_server").checks_credentials:
        pytest.skip("moto's conditional writes are not atomic")

    async def race(storage):
        puts = [storage.put("claim", b"%d" % writer, exclusive=True) for writer in range(8)]
        return await asyncio.gather(*puts, return_exceptions=True)

    with Runtime(disk_or_s3, None) as runtime:
        errors = runtime.run(race(runtime.storage))
        content = runtime.run(runtime.storage.read("claim", 0, 9))

    winners = [writer for writer, error in enumerate(errors) if error is None]
    assert winners == [int(content)]


@pytest.mark.parametrize("size", [0, 1000, 16 << 20, (33 << 20) + 1])
def test_a_stream_becomes_one_file(storage, size):
    data = os.urandom(size)

    storage.stream("x/y/big", blocks_of(data, 3_000_001))

    assert storage.read("x/y/big", 0, size + 1) == data
    assert storage.list("x/y") == ["big"]
    storage.delete("x/y/big")


@pytest.mark.parametrize("size", [1000, 20 << 20])
def test_a_stream_that_fails_leaves_nothing(storage, any_url, size, request):
    with pytest.raises(streamckpt.CheckpointError, match="halfway"):
        storage.stream("x/short", blocks_of(bytes(size), 1 << 20, fail=True))
    gc.collect()  # Some backends publish a file that is still open when it is collected.

    assert storage.list("x") == []
    if any_url.startswith("s3:"):
        assert request.getfixturevalue("s3_server").uploads(any_url) == []


def test_listing_sees_other_writers_and_names_are_literal(storage, any_url):
    assert storage.list() == []
    assert storage.list("none") == []
    storage.put("run1/a", b"1")
    assert storage.list() == ["run1"]

    with Runtime(any_url, None) as runtime:
        other_writer = BlockingStorage(runtime)
        for key in ("run[1]/a", "run[1]/é *", "top"):
            other_writer.put(key, b"2")
    assert storage.list() == ["run1", "run[1]", "top"]

    # As a pattern, this key would match run1/a. The second call finds nothing to delete.
    storage.delete("run[1]/a")
    storage.delete("run[1]/a")
    assert storage.list("run[1]") == ["é *"]
    assert storage.list("run1") == ["a"]


def test_a_checkpoint_goes_to_any_backend_and_merges_there(any_url):
    url = f"{any_url}/my run [1] é/"
    model = torch.nn.Linear(3, 2)
    for step in (1, 2):
        streamckpt.save(url, {"model": model}, step)
        assert streamckpt.verify(url).step == step

    streamckpt.merge(url, f"{any_url}/out", format="streamckpt")
    streamckpt.merge(url, f"{any_url}/out/hub")

    first_step = streamckpt.checkpoints(url)[0].url
    for source in (first_step, f"{any_url}/out"):
        assert_same(streamckpt.load(source).state["model"], model.state_dict())


def test_no_byte_passes_through_the_temporary_folder(any_url, tmp_path, monkeypatch):
    watched = tmp_path / "watched"
    watched.mkdir()
    os.utime(watched, (0, 0))  # Making a file there, however briefly, would change this time.
    monkeypatch.setenv("TMPDIR", str(watched))
    monkeypatch.setattr("tempfile.tempdir", str(watched))

    streamckpt.save(any_url, {"a": counting(1 << 20)})

    assert watched.stat().st_mtime == 0


def test_only_a_file_has_a_size(storage):
    storage.put("folder/file", b"0123456789")
    storage.put("folder/empty", b"")
    sizes = {key: storage.size(key) for key in ("folder/file", "folder/empty", "folder/missing", "folder")}
    assert sizes == {"folder/file": 10, "folder/empty": 0, "folder/missing": None, "folder": None}
