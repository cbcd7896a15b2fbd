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
from bench.peak import peak_growth

action, url, layers, meeting, rank, size = sys.argv[1:]
dist.init_process_group("gloo", init_method=f"file://{meeting}", rank=int(rank), world_size=int(size))

def build(seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(int(layers))))

found, real_call = {"bytes": 0}, AioBaseClient._make_api_call

async def counted_call(self, operation, arguments):
    reply = await real_call(self, operation, arguments)
    if operation == "GetObject":
        found["bytes"] += reply["ContentLength"]
    return reply

AioBaseClient._make_api_call = counted_call
model = torch.nn.parallel.DistributedDataParallel(build(0 if action == "save" else 1))
if action == "save":
    streamckpt.save(url, {"model": model})
else:
    streamckpt.checkpoints(url)  # It imports the S3 client.
    dist.barrier()
    began, cpu_began = time.perf_counter(), time.process_time()
    with peak_growth(found, "memory"):
        streamckpt.load(url, {"model": model})
    found |= {"seconds": time.perf_counter() - began, "cpu": time.process_time() - cpu_began}
    assert all(map(torch.equal, model.parameters(), build(0).parameters()))
print(json.dumps(found))
dist.barrier()
dist.destroy_process_group()
"""


def _on_replicas(action, tree, endpoint, url, layers):
    """What each rank has measured."""
    settings = {"AWS_ENDPOINT_URL": endpoint, "GLOO_SOCKET_IFNAME": "lo", "LOCAL_WORLD_SIZE": str(REPLICAS)}
    environment = earlier.environment_of(tree) | settings | {"OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        ranks = []
        for rank in range(REPLICAS):
            arguments = map(str, (action, url, layers, f"{folder}/meeting", rank, REPLICAS))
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
        "memory of a rank (MB)": max(found["memory"] for found in by_rank) / 1e6,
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
    passed = True
    with tempfile.TemporaryDirectory() as earlier_tree, s3server.running() as server:
        os.environ["AWS_ENDPOINT_URL"] = server.endpoint
        earlier.check_out(arguments.against, earlier_tree)
        trees = {"then": earlier_tree, "now": earlier.ROOT}
        urls = {name: f"s3://{s3server.BUCKET}/{name}" for name in trees}  # Each tree loads what it has saved.
        for name, tree in trees.items():
            _on_replicas("save", tree, server.endpoint, urls[name], layers)
        sizes = {name: sum(files(url).values()) for name, url in urls.items()}

        for label, limits in LINKS.items():
            samples = defaultdict(lambda: defaultdict(list))
            with link.capped(server.endpoint, **limits) if limits else contextlib.nullcontext(server.endpoint) as near:
                for _ in range(arguments.rounds):
                    for name, tree in trees.items():
                        by_rank = _on_replicas("load", tree, near, urls[name], layers)
                        for measure, value in _measures(by_rank, sizes[name]).items():
                            samples[measure][name].append(value)
            print(f"{label}:")
            for measure, by_tree in samples.items():
                now, then = _spread(by_tree["now"]), _spread(by_tree["then"])
                print(f"  {measure}: {now}, and {then} at {arguments.against}", flush=True)
            passed &= max(samples["read, over the checkpoint"]["now"]) <= MOST_READ
    return passed


if __name__ == "__main__":
    sys.exit(0 if main() else "A target was missed.")
