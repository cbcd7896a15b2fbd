"""`streamckpt doctor`. Its checks of a GPU are tested in tests/gpu."""

import secrets
import shutil

import pytest
import torch

from tests.support.chunks import KERNELS, using
from tests.support.faults import disk_full
from tests.support.proxy import proxy


def test_a_healthy_machine_passes_and_no_file_stays(disk_or_s3, sidecar, call):
    result = call("doctor", disk_or_s3, "--size", "9 MiB", "--daemon", sidecar.socket, "--json")
    assert result.code == 0
    statuses = {name: check["status"] for name, check in result.json["checks"].items()}
    assert statuses == {
        "storage": "ok",
        "throughput": "ok",
        "codec": "ok" if shutil.which("cc") else "warning",
        "memory": "ok",
        "sidecar": "ok",
        "gpu": "ok" if torch.cuda.is_available() else "skipped",
    }
    assert call("ls", disk_or_s3).err.startswith("CheckpointNotFoundError: There is nothing")


def test_it_reports_all_that_fails(run, call):
    with disk_full(lambda key: True):
        result = call("doctor", run, "--state-size", "900tb")
    assert result.code == 1
    names_and_statuses = [line.split()[:2] for line in result.out.splitlines()]
    assert names_and_statuses[:2] == [["storage", "failed"], ["throughput", "skipped"]]
    assert ["memory", "failed"] in names_and_statuses


@pytest.mark.parametrize("name", KERNELS)
def test_it_says_which_kernel_is_in_use(run, call, name):
    with using(name):
        result = call("doctor", run, "--size", "1kB", "--json")
    assert result.code == 0
    assert name in result.json["checks"]["codec"]["detail"].lower()


@pytest.mark.parametrize("is_full", [False, True])
def test_the_folders_that_it_makes_go_and_those_that_were_there_stay(tmp_path, call, is_full):
    existing = tmp_path / "runs"
    existing.mkdir()
    for url in (existing / "project/new", existing):
        with disk_full(lambda key: is_full):
            assert call("doctor", url, "--size", "1kB").code == int(is_full)
        assert list(existing.iterdir()) == []


@pytest.mark.parametrize(("size", "advice"), [("7B", "84GB"), ("1.5b", "18GB"), ("70", "840GB")])
def test_a_state_size_that_counts_parameters_is_questioned(run, call, size, advice):
    result = call("doctor", run, "--size", "1kB", "--state-size", size, "--json")
    assert result.code == 0
    memory = result.json["checks"]["memory"]
    assert memory["status"] == "warning"
    assert "billion parameters" in memory["detail"]
    assert advice in memory["detail"]


@pytest.mark.parametrize("size", ["7kB", "1 KiB", "7MB", "7000000"])
def test_a_state_size_in_bytes_is_not_questioned(run, call, size):
    result = call("doctor", run, "--size", "1kB", "--state-size", size, "--json")
    assert result.json["checks"]["memory"]["status"] == "ok"


@pytest.fixture
def versioned_bucket(s3_server):
    bucket = f"versioned-{secrets.token_hex(4)}"
    s3_server.client.create_bucket(Bucket=bucket)
    s3_server.client.put_bucket_versioning(Bucket=bucket, VersioningConfiguration={"Status": "Enabled"})
    return bucket


@pytest.mark.slow
def test_a_versioned_bucket_is_reported_and_keeps_no_version_of_a_probe(s3_server, versioned_bucket, call):
    client = s3_server.client
    others = ["run/.probe-of-a-live-job", "run/deleted"]
    for key in others:
        client.put_object(Bucket=versioned_bucket, Key=key, Body=b"theirs")
    client.delete_object(Bucket=versioned_bucket, Key="run/deleted")

    result = call("doctor", f"s3://{versioned_bucket}/run", "--size", "1kB", "--json")

    storage = result.json["checks"]["storage"]
    assert storage["status"] == "warning"
    assert "versioned" in storage["detail"]
    left = client.list_object_versions(Bucket=versioned_bucket)
    assert sorted(version["Key"] for version in left["Versions"]) == others
    assert [marker["Key"] for marker in left["DeleteMarkers"]] == ["run/deleted"]


def test_versions_that_may_not_be_deleted_are_named(s3_server, versioned_bucket, call):
    with (
        proxy(s3_server, lambda _, path, __: "versionId=" in path and "deny") as options,
        pytest.warns(match=r"old versions of .*/run/\.probe-"),
    ):
        endpoint = f"endpoint_url={options['endpoint_url']}"
        assert call("doctor", f"s3://{versioned_bucket}/run", "--size", "1kB", "-o", endpoint).code == 0
