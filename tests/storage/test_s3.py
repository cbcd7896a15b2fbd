"""The S3 backend, and what it does when the server misbehaves."""

import collections
import itertools
import threading

import pytest
import torch

import streamckpt
from streamckpt.storage.deadline import Activity
from streamckpt.storage.s3 import S3Storage
from tests.support.compare import assert_same, counting, files_of
from tests.support.proxy import proxy


def large():
    """A state that is uploaded in five parts."""
    return {"a": counting(9 << 20)}


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["throttle", "crash", "reset", "lose reply"])
def test_the_first_try_of_every_request_fails(s3_server, s3_run, fault):
    tries = collections.Counter()

    def decide(method, path, headers):
        without_upload_id = path.partition("uploadId=")[0]
        part_number = path.partition("partNumber=")[2][:1]
        request = (method, without_upload_id, part_number, headers["Range"])
        tries[request] += 1
        if fault == "lose reply" and path.endswith("?uploads"):
            return None  # A lost reply to a create leaves an empty upload whose id we never learn.
        return fault if tries[request] == 1 else None

    with proxy(s3_server, decide) as options:
        streamckpt.save(s3_run, large(), compression="none", storage_options=options)
        assert_same(streamckpt.load(s3_run, storage_options=options).state, large())
    assert s3_server.uploads(s3_run) == []


def test_a_cut_download_is_retried_and_reads_are_merged(s3_server, s3_run):
    streamckpt.save(s3_run, large(), compression="none")
    ranges = []

    def decide(method, path, headers):
        if path.endswith(".data"):
            ranges.append(headers["Range"])
            return "cut reply" if ranges.count(ranges[-1]) == 1 else None

    with proxy(s3_server, decide) as options:
        assert_same(streamckpt.load(s3_run, storage_options=options).state, large())
    assert len(set(ranges)) == 5  # For 36 chunks.


def test_parts_and_ranges_go_in_parallel_also_across_files(s3_server, s3_run, monkeypatch):
    monkeypatch.setenv("STREAMCKPT_WRITES", "8")
    monkeypatch.setenv("STREAMCKPT_READS", "8")
    monkeypatch.setattr("streamckpt.engine.write.data_files.FILE_SIZE", 32 << 20)
    state = {"a": counting(16 << 20)}
    together = threading.Barrier(8)

    def decide(method, path, _):
        if "partNumber" in path or (method == "GET" and path.endswith(".data")):
            together.wait(12)

    with proxy(s3_server, decide) as options:
        streamckpt.save(s3_run, state, compression="none", storage_options=options)
        assert_same(streamckpt.load(s3_run, storage_options=options).state, state)
    assert not together.broken


def test_fewer_parts_go_at_once_after_the_server_has_throttled_them(s3_server, s3_run, monkeypatch):
    monkeypatch.setenv("STREAMCKPT_WRITES", "8")
    call = S3Storage._call
    state = {"a": counting(16 << 20)}
    together = threading.Barrier(8)
    tries = itertools.count()
    in_flight = set()
    counts_in_flight = []  # At the start of each try of a part.

    async def watched(self, method, **arguments):
        if method != "upload_part":
            return await call(self, method, **arguments)
        in_flight.add(arguments["PartNumber"])
        counts_in_flight.append(len(in_flight))
        try:
            return await call(self, method, **arguments)
        finally:
            in_flight.remove(arguments["PartNumber"])

    def throttle_the_first_tries(_, path, __):
        if "partNumber" in path and next(tries) < 8:
            together.wait(12)
            return "throttle"
        return None

    monkeypatch.setattr(S3Storage, "_call", watched)
    with proxy(s3_server, throttle_the_first_tries) as options:
        streamckpt.save(s3_run, state, compression="none", storage_options=options)
    assert max(counts_in_flight[:8]) == 8
    assert max(counts_in_flight[8:]) <= 4
    assert_same(streamckpt.load(s3_run).state, state)


@pytest.mark.parametrize(
    ("fault", "kind"), [("deny", streamckpt.StorageAccessError), ("throttle", streamckpt.StorageError)]
)
def test_a_lasting_fault_aborts_the_upload(s3_server, s3_run, fault, kind):
    with proxy(s3_server, lambda _, path, __: "partNumber=2" in path and fault) as options, pytest.raises(kind):
        streamckpt.save(s3_run, large(), timeout=8, compression="none", storage_options=options)
    assert s3_server.uploads(s3_run) == []
    assert streamckpt.checkpoints(s3_run) == []


def test_wrong_credentials(s3_server, s3_run):
    options = {"key": "test", "secret": "not-the-secret"}
    with proxy(s3_server, lambda *_: "deny") as denying:
        if not s3_server.checks_credentials:
            options |= denying
        for call in (streamckpt.load, lambda url, **more: streamckpt.Checkpointer(url, {}, **more).resume()):
            with pytest.raises(streamckpt.StorageAccessError, match="Check the credentials") as raised:
                call(s3_run, storage_options=options)
            assert "not-the-secret" not in str(raised.value)


def test_no_credentials(s3_run, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(streamckpt.StorageAccessError, match="Unable to locate credentials"):
        streamckpt.save(s3_run, {})


def test_a_missing_bucket_is_not_an_empty_run(s3_server):
    with pytest.raises(streamckpt.CheckpointNotFoundError, match="bucket"):
        streamckpt.checkpoints("s3://no-such-bucket/run")


def test_an_endpoint_that_never_answers(s3_server, s3_run):
    with proxy(s3_server, lambda *_: "reset") as options, pytest.raises(streamckpt.StorageError, match="storage is up"):
        streamckpt.load(s3_run, storage_options=options)


def test_credentials_are_not_stored(s3_run, tmp_path):
    import s3fs

    streamckpt.save(s3_run, {"a": torch.ones(1)}, storage_options={"key": "test", "secret": "testsecret"})
    s3fs.S3FileSystem(skip_instance_cache=True).get(s3_run, str(tmp_path / "copy"), recursive=True)
    assert not any(b"testsecret" in data for data in files_of(tmp_path).values())
    assert streamckpt.verify(tmp_path / "copy").step == 0


def test_doubled_slashes_and_dots_name_the_same_run(s3_run):
    streamckpt.save(f"{s3_run}//a/./b/../c", {"a": 1})
    assert streamckpt.load(f"{s3_run}//a/./b/../c").state == streamckpt.load(f"{s3_run}/a/c").state == {"a": 1}


def test_a_reply_to_a_part_counts_as_progress_for_the_deadline(s3_server, s3_run, monkeypatch):
    """As behind a proxy that takes all parts at once, and passes them on slowly."""
    call = S3Storage._call
    events = []

    async def watched(self, method, **arguments):
        reply = await call(self, method, **arguments)
        events.append(method)
        return reply

    monkeypatch.setattr(S3Storage, "_call", watched)
    monkeypatch.setattr(Activity, "note", lambda self: events.append("progress"))
    streamckpt.save(s3_run, large(), compression="none")
    assert [after for event, after in itertools.pairwise(events) if event == "upload_part"] == ["progress"] * 5
