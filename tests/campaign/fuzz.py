"""Nonsense for every parser, under valid checksums where there are any. Only our own errors may come out."""

import contextlib
import copy
import io
import json
import os
import random
import resource
import signal
import socket
import struct
import warnings
from collections import Counter

import msgspec
import numpy as np
import psutil
import torch

import streamckpt
from streamckpt.cli import diff, inspect, ls, prune
from streamckpt.engine.host.arena import Arena
from streamckpt.format.codec import chunk_codec
from streamckpt.format.codec.buffers import MAX_CHUNK_SIZE, StoredChunk
from streamckpt.sidecar import protocol
from streamckpt.sidecar.framing import Connection
from tests.campaign import damage
from tests.state import test_typed_values as typed_values
from tests.support import low_precision, models, sidecars
from tests.support.chunks import bytes_of, encode_tensor
from tests.support.formats import read_json, write_json
from tests.support.ranks import passes_on_ranks

MEMORY_CAP, SECONDS_CAP = 2 << 30, 20
ODD = [
    *(None, True, 0, 1, 2, -1, 7, 255, 1 << 20, 1 << 31, 1 << 47, (1 << 63) - 1, 1 << 64, 0.5, 1e308),
    *("", "#", "#0", "#[", '#{"int":"0x"}', "\x1b[2J", "../../x.data", "/etc/passwd", "x" * 5000, "float64", "sharded"),
    *("tensor", "link", "slot", "optimizer", "module", "container", "value", "deque", "sparse_coo", "quantized"),
    *([], {}, [[]], [0], [1] * 40, [1 << 30, 1 << 30], [[0, 1 << 20]], ["a"] * 200, {"0": 0}, {"dict": [0]}),
    *({"range": [0, 1 << 60, 1]}, {"numpy.array": ["<f8", [1 << 40], {"bytes": ""}]}, {"bytearray": 1 << 40}),
    json.loads("[" * 200 + "]" * 200),
]
# The names and the parts of typed values and tensor subclasses.
ODD_TYPED = [
    *("os.system", "builtins.eval", "torch.Tensor", "torch.distributed.tensor.DTensor", "argparse.Namespace"),
    *("torch.distributed.device_mesh.DeviceMesh", "torchao.optim.subclass_4bit.OptimState4bit", "x.Progress"),
    *("__class__", "__dict__", "__init__", "__fields_set__", "__is_own_dict__", "flatten_spec", "${oc.env:HOME}"),
    *("object", "namedtuple", "enum", "omegaconf", "getstate", "tensor_subclass", "local_shard", "str", "list", "dict"),
    *({"typed": []}, {"typed": ["a", "object", None, {"dict": [1, 2]}]}, {"typed": ["a", "enum", [], {"dict": []}]}),
    *({"BytesIO": [{"bytes": ""}, 1 << 50]}, {"tuple": [1 << 40, 1 << 20]}),
]


def _places(tree):
    for key in list(tree) if isinstance(tree, dict) else range(min(len(tree), 200)):
        yield tree, key
        if isinstance(tree[key], dict | list):
            yield from _places(tree[key])


def mutate(chance, tree, odd=ODD):
    places = list(_places(tree := copy.deepcopy(tree)))
    (holder, key), (other, other_key) = chance.choice(places), chance.choice(places)
    alike = [h[k] for h, k in places if k == key and isinstance(key, str)] or [other[other_key]]
    roll = chance.random()
    if roll < 0.15:
        del holder[key]
    elif roll < 0.3 and type(holder[key]) is int:
        holder[key] += chance.choice([-1, 1])
    elif roll < 0.35 and isinstance(holder, list):
        holder.append(copy.deepcopy(holder[key]))
    else:
        holder[key] = copy.deepcopy(chance.choice(alike if roll < 0.55 else odd))
    return tree


@contextlib.contextmanager
def _capped(counts, what):
    signal.alarm(SECONDS_CAP)  # Its default action ends the process.
    try:
        yield
        counts[f"{what} accepted"] += 1
    except streamckpt.CheckpointError:
        counts[f"{what} refused"] += 1
    finally:
        signal.alarm(0)


def _cap_memory():
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + MEMORY_CAP, resource.RLIM_INFINITY))


def _use(run, step, state, chance):
    def resume():
        with streamckpt.Checkpointer(run, state(), daemon=False, on_resize="skip") as ckpt:
            ckpt.resume(step)

    def compare():
        with contextlib.suppress(diff.typer.Exit):
            diff.diff(str(run), None, step)

    others = [lambda: inspect.inspect(str(run)), lambda: ls.ls(str(run)), compare, resume, resume]
    others += [lambda: prune.prune(str(run), keep=1, keep_best="loss:min", dry_run=True)]
    others += [lambda: streamckpt.verify(run, step)]
    with contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(streamckpt.CheckpointError):
        chance.choice(others)()
    streamckpt.load(run, step=step)


def _records(folder, count, seed):
    chance, counts = random.Random(seed), Counter()
    warnings.simplefilter("ignore")
    models.train(trained := models.build())
    streamckpt.save(folder / "model", trained, 2, metrics={"loss": 1.0})
    _cap_memory()
    for _ in range(count):
        run, state = chance.choice([(folder / "model", models.build), (folder / "sharded", lambda: damage.version(0))])
        meta_path, receipt_path = run / "step-00000002/meta.json", next(run.glob("step-00000002/*/rank-00000.json"))
        before = {path: path.read_bytes() for path in (meta_path, receipt_path)}
        meta, receipt = ({part: read_json(path)[part] for part in ("head", "body")} for path in before)
        what = chance.choice(["meta", "receipt"])
        changed = {"head": None, "body": None} | mutate(chance, meta if what == "meta" else receipt)
        if what == "receipt":
            meta["body"]["receipts"][0] = write_json(receipt_path, changed["head"], json.dumps(changed["body"]))
        meta = changed if what == "meta" else meta
        write_json(meta_path, meta["head"], json.dumps(meta["body"]))
        with _capped(counts, what):
            _use(run, 2, state, chance)
        for path, data in before.items():
            path.write_bytes(data)
    return counts


def records(folder, count, seed=0):
    damage.make_run(folder / "sharded")
    return passes_on_ranks(0, _records, folder, count, seed)[0]


def _typed_state():
    kinds = {name: make(2) for name, make in typed_values.MAKERS.items()}
    low_bit = low_precision.build(0, "AdamW4bit", shapes=[(32, 128)])
    quantized = low_precision.build(0, convert=low_precision.int8)["model"]
    return {"top": kinds, "list": [make(2) for make in typed_values.MAKERS.values()], "quantized": quantized, **low_bit}


def _typed_records(folder, count, seed):
    chance, counts = random.Random(seed), Counter()
    warnings.simplefilter("ignore")
    low_precision.train(trained := _typed_state(), 0)
    streamckpt.save(folder, trained, 2, attach={"config": {"rate": 1}})
    path = folder / "step-00000002/meta.json"
    meta = read_json(path)
    catalog = meta["body"]["catalog"]
    _cap_memory()
    for _ in range(count):
        what = chance.choice(["entry", "value"])
        body = copy.deepcopy(meta["body"])
        odd = chance.choice([ODD, ODD_TYPED, ODD_TYPED])
        if what == "value":
            typed = [key for key, value in body["values"].items() if isinstance(value, dict | list) and value]
            key = chance.choice(typed)
            body["values"][key] = mutate(chance, body["values"][key], odd)
        else:
            classes = [entry["path"] for entry in catalog["entries"] if "class_name" in entry]
            near = [
                i
                for i, entry in enumerate(catalog["entries"])
                if entry["path"] in classes or entry["path"][:-1] in classes
            ]
            index = chance.choice(near)
            body["catalog"]["entries"][index] = mutate(chance, catalog["entries"][index], odd)
        write_json(path, meta["head"], json.dumps(body))
        with _capped(counts, what):
            _use(folder, 2, _typed_state, chance)
    return counts


def typed_records(folder, count, seed=0):
    return passes_on_ranks(0, _typed_records, folder, count, seed)[0]


def _chunks(count, seed):
    chance, counts, samples = random.Random(seed), Counter(), []
    torch.manual_seed(seed)
    for tensor in (torch.randn(3000), torch.randn(3000).bfloat16(), torch.zeros(3000).double(), torch.randn(3000) > 0):
        samples.append((bytes_of(tensor), encode_tensor(tensor).tobytes()))
    _cap_memory()
    for _ in range(count):
        raw, good = chance.choice(samples)
        data = bytearray(good)
        for _ in range(chance.randint(1, 4)):
            at = chance.randrange(min(len(data) + 1, chance.choice([8, 40, 1 << 20])))
            data[at : at + chance.choice([0, 1, 1, 1, 4, 1 << 20])] = chance.randbytes(chance.choice([0, 1, 1, 1, 4]))
        size = chance.choice([len(raw)] * 6 + [1, len(raw) - 1, MAX_CHUNK_SIZE])
        stored = np.frombuffer(bytes(data), np.uint8)
        with _capped(counts, "chunk"):
            try:
                found = chunk_codec.decode_batch([StoredChunk(stored, size, chunk_codec.checksum(raw))])
            except chunk_codec.DamagedChunkError as error:  # As its callers do.
                raise streamckpt.CorruptCheckpointError(error.reason) from None
            assert found.tobytes() == raw.tobytes()
    return counts


def chunks(count, seed=0):
    return passes_on_ranks(0, _chunks, count, seed)[0]


def _conversation(run, path):
    """What a real trainer sends for one save."""
    sent, send = [], Connection.send
    Connection.send = lambda self, message, *rest: (sent.append(message), send(self, message, *rest))
    streamckpt.save(run, {"a": torch.ones(10), "b": 1}, daemon=path, timeout=2)
    return [json.loads(msgspec.json.encode(message)) for message in sent]


def _talk(path, frames):
    """Returns whether the sidecar refused."""
    arena = Arena(40)
    arena.next_generation()
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(path)
        client.settimeout(SECONDS_CAP)
        with contextlib.suppress(BrokenPipeError, ConnectionResetError):
            for frame in frames:
                socket.send_fds(client, [frame], [arena.descriptor.number] * (b'"Adopt"' in frame))
            client.shutdown(socket.SHUT_WR)
        replies = b""
        with contextlib.suppress(ConnectionResetError):
            while part := client.recv(1 << 16):
                replies += part
    return b'"Refused"' in replies


def sockets(folder, count, seed=0):
    chance, counts = random.Random(seed), Counter()
    with sidecars.sidecar() as sidecar:  # It fails if the log shows an error that is not ours.
        sidecar.start()
        limit = psutil.Process(sidecar.pid).memory_info().vms + MEMORY_CAP
        resource.prlimit(sidecar.pid, resource.RLIMIT_AS, (limit, limit))
        good = passes_on_ranks(0, _conversation, folder / "run", sidecar.socket)[0]
        for number in range(count):
            script, at = copy.deepcopy(good), chance.randrange(len(good))
            if chance.random() < 0.1:
                script.insert(chance.randrange(len(script)), script[at])
            elif chance.random() < 0.8:
                script[at] = mutate(chance, script[at])
            url = json.loads(msgspec.json.encode(os.fsencode(folder / str(number))))
            # Whatever else it says, the sidecar is to write nowhere but here.
            bodies = [json.dumps(each | {"url": url} if "url" in each else each).encode() for each in script]
            frames = [struct.pack("<4sII", b"sckp", protocol.VERSION, len(body)) + body for body in bodies]
            if script == good and "url" not in script[at]:
                frame = frames[at] = bytearray(frames[at])
                frame[chance.randrange(min(len(frame), chance.choice([12, 1 << 20])))] = chance.randrange(256)
            counts[f"conversation {'refused' if _talk(sidecar.socket, frames) else 'accepted'}"] += 1
        assert not sidecar.idle()["saves"]
    return counts
