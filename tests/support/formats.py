"""A reader and an editor of checkpoints, written from docs/format.md. They import nothing from streamckpt."""

import json
import struct

import numpy as np
import xxhash
import zstandard


def checksum(data):
    return xxhash.xxh3_128_hexdigest(data)


def read_json(path):
    first, second = path.read_bytes().split(b"\n", 1)
    document = json.loads(first + second)
    assert document["format"] in (1, 2)
    assert checksum(first[first.index(b'"format"') :] + b"\n") == document["checksum"]
    assert (len(second), checksum(second)) == (document["body_size"], document["body_checksum"])
    return document


def write_json(path, head, body, version=2):
    """With valid checksums, whatever it says. Returns the checksum."""
    second = f'"body":{body if isinstance(body, str) else json.dumps(body)}}}\n'.encode()
    sums = f'"body_size":{len(second)},"body_checksum":"{checksum(second)}"'
    rest = f'"format":{version},{sums},"head":{json.dumps(head)},\n'.encode()
    path.write_bytes(f'{{"checksum":"{checksum(rest)}",'.encode() + rest + second)
    return checksum(rest)


def make_newer(path):
    """As a later release might write it."""
    write_json(path, read_json(path)["head"], {"unheard": "of"}, version=3)


def decode(chunk, raw_size):
    if len(chunk) == raw_size:
        return chunk
    lanes, at = [], 1 + 6 * chunk[0]
    for width, method, size in struct.iter_unpack("<BBI", chunk[1:at]):
        data = chunk[at : (at := at + size)]
        lanes.append(np.frombuffer(zstandard.decompress(data) if method else data, np.uint8).reshape(-1, width))
    return np.hstack(lanes).tobytes()


def read_tensors(folder):
    """By dotted name, as NumPy arrays. Of a per-rank tensor, the last rank's."""
    meta = read_json(folder / "meta.json")
    attempt, entries = meta["head"]["attempt"], meta["body"]["catalog"]["entries"]
    tensors = {tuple(e["path"]): np.zeros(e["shape"], e["dtype"]) for e in entries if e["is"] == "tensor"}
    for rank, expected in enumerate(meta["body"]["receipts"]):
        receipt = read_json(folder / f"{attempt['job']:06d}-{attempt['save']:06d}" / f"rank-{rank:05d}.json")
        assert receipt["checksum"] == expected
        files, stream = receipt["body"]["files"], b""
        for size, digest, file, offset, stored in receipt["body"]["chunks"]:
            step, _, name = files[file][0].partition("/")
            home = folder if int(step.removeprefix("step-")) == attempt["step"] else folder.parent / step
            raw = decode((home / name).read_bytes()[offset : offset + stored], size)
            assert (len(raw), checksum(raw)) == (size, digest)
            stream += raw
        start = 0
        for index, box in receipt["body"]["pieces"]:
            tensor, (offset, size) = tensors[tuple(entries[index]["path"])], receipt["body"]["boxes"][box]
            elements = np.frombuffer(stream, tensor.dtype, np.prod(size, dtype=int), start).reshape(size)
            tensor[tuple(slice(a, a + n) for a, n in zip(offset, size, strict=True))] = elements
            start += elements.nbytes
    tensors |= {tuple(e["path"]): tensors[tuple(e["target"])] for e in entries if e["is"] == "link"}
    return {".".join(path): tensor for path, tensor in tensors.items()}
