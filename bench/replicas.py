"""Four real DDP replicas load one checkpoint from S3: this tree and an earlier commit, in turns."""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict

from bench import earlier, link
from tests.support import s3server
from tests.support.runs import files

REPLICAS = 4
MOST_READ = 1.1  # Of the checkpoint's size.
# The arguments of `link.capped`, or None for the server itself.
LINKS = {
    "loopback": None,
    "50 MB/s for all": {"rate": 50e6},
    "30 ms away, 2 MB/s a connection": {"rate": 2e6, "per_connection": True, "round_trip": 0.03},
}

# One rank. It runs in either tree, and so uses only the public interface. It counts the bytes of every reply to a GET.
_RANK = """
import json, sys, time, torch, torch.distributed as dist, streamckpt
from aiobotocore.client import AioBaseClient

action, url, layers, meeting, rank, size, *endpoints = sys.argv[1:]
dist.init_process_group("gloo", init_method=f"file://{meeting}", rank=int(rank), world_size=int(size))

def build(seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(int(layers))))

found, by_endpoint, real_call = {"bytes": 0}, [], AioBaseClient._make_api_call

async def counted_call(self, operation, arguments):
    reply = await real_call(self, operation, arguments)
    if operation == "GetObject":
        found["bytes"] += reply["ContentLength"]
    return reply

AioBaseClient._make_api_call = counted_call
model = torch.nn.parallel.DistributedDataParallel(build(0 if action == "save" else 1))
if action == "save":
    streamckpt.save(url, {"model": model})
streamckpt.checkpoints(url)  # It imports the S3 client.
expected = list(build(0).parameters())
for endpoint in endpoints:
    for parameter in model.parameters():
        parameter.data.zero_()
    found = {"bytes": 0}
    dist.barrier()
    began, cpu_began = time.perf_counter(), time.process_time()
    streamckpt.load(url, {"model": model}, storage_options={"endpoint_url": endpoint})
    by_endpoint.append(found | {"seconds": time.perf_counter() - began, "cpu": time.process_time() - cpu_began})
    assert all(map(torch.equal, model.parameters(), expected))
print(json.dumps(by_endpoint))
dist.barrier()
dist.destroy_process_group()
"""


def _on_replicas(action, tree, url, layers, endpoints=()):
    """What each rank has measured, for a load through each of `endpoints`."""
    settings = {"GLOO_SOCKET_IFNAME": "lo", "LOCAL_WORLD_SIZE": str(REPLICAS)}
    environment = earlier.environment_of(tree) | settings | {"OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        ranks = []
        for rank in range(REPLICAS):
            arguments = map(str, (action, url, layers, f"{folder}/meeting", rank, REPLICAS, *endpoints))
            command = [sys.executable, "-c", _RANK, *arguments]
            process = subprocess.Popen(command, cwd=tree, env=environment, stdout=subprocess.PIPE)
            ranks.append(stack.enter_context(process))
            stack.callback(process.kill)
        return [json.loads(process.communicate()[0]) for process in ranks]


def _measures(by_rank, checkpoint_bytes):
    return {
        "read, over the checkpoint": sum(found["bytes"] for found in by_rank) / checkpoint_bytes,
        "load (s)": max(found["seconds"] for found in by_rank),
        "CPU of all ranks (s)": sum(found["cpu"] for found in by_rank),
    }


def _spread(values):
    return f"{statistics.median(values):.3f} ({min(values):.3f} to {max(values):.3f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    earlier.add_option(parser)
    parser.add_argument("--mib", type=int, default=256, help="the size of the model")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    layers = arguments.mib // 16
    os.environ.update(s3server.ENVIRONMENT)
    samples = {label: defaultdict(lambda: defaultdict(list)) for label in LINKS}
    with tempfile.TemporaryDirectory() as earlier_tree, s3server.running() as server, contextlib.ExitStack() as links:
        os.environ["AWS_ENDPOINT_URL"] = server.endpoint
        earlier.check_out(arguments.against, earlier_tree)
        trees = {"then": earlier_tree, "now": earlier.ROOT}
        urls = {name: f"s3://{s3server.BUCKET}/{name}" for name in trees}  # Each tree loads what it has saved.
        for name, tree in trees.items():
            _on_replicas("save", tree, urls[name], layers)
        sizes = {name: sum(files(url).values()) for name, url in urls.items()}
        endpoints = [
            links.enter_context(link.capped(server.endpoint, **limits)) if limits else server.endpoint
            for limits in LINKS.values()
        ]
        for _ in range(arguments.rounds):
            for name, tree in trees.items():
                by_link = zip(*_on_replicas("load", tree, urls[name], layers, endpoints), strict=True)
                for label, by_rank in zip(LINKS, by_link, strict=True):
                    for measure, value in _measures(by_rank, sizes[name]).items():
                        samples[label][measure][name].append(value)

    for label, by_measure in samples.items():
        print(f"{label}:")
        for measure, by_tree in by_measure.items():
            print(f"  {measure}: {_spread(by_tree['now'])}, and {_spread(by_tree['then'])} at {arguments.against}")
    return all(max(by_measure["read, over the checkpoint"]["now"]) <= MOST_READ for by_measure in samples.values())


if __name__ == "__main__":
    sys.exit(0 if main() else "A target was missed.")
