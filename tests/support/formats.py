"""A reader and an editor of checkpoints, written from docs/format.md. They import nothing from streamckpt."""

import io
import json
import math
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
    is_rotated, count = divmod(chunk[0], 128)
    file = io.BytesIO(chunk[1:])
    headers = list(struct.iter_unpack("<BBI", file.read(6 * count)))
    words = raw_size // sum(width for width, _, _ in headers)
    lanes = [decode_lane(method, file.read(size), words * width) for width, method, size in headers]
    rows = np.hstack([np.frombuffer(lane, np.uint8).reshape(words, -1) for lane in lanes])
    if is_rotated:
        upper = rows[:, -2] + 256 * rows[:, -1].astype(int)
        upper = upper // 2 + upper % 2 * 2**15
        rows[:, -1], rows[:, -2] = divmod(upper, 256)
    return rows.tobytes()


def decode_lane(method, data, size):
    if method == 1:
        return zstandard.decompress(data)
    if method == 2:
        return decode_tiers(io.BytesIO(data), size)
    return {0: data, 3: bytes(size)}[method]


def decode_tiers(file, size):
    is_centred, tiers = file.read(2)
    centres = np.frombuffer(file.read(math.ceil(size / 256) * is_centred), np.uint8)
    symbols = np.zeros(size, np.uint8)
    waiting = np.arange(size)
    for _ in range(tiers):
        (bits,) = file.read(1)
        table = np.frombuffer(file.read(2**bits - 1), np.uint8)
        k = np.arange(len(waiting))
        planes = [np.frombuffer(file.read(math.ceil(len(k) / 8)), np.uint8) for _ in range(bits)]
        codes = sum((plane[k // 8] >> k % 8) % 2 * 2**bit for bit, plane in enumerate(planes))
        symbols[waiting[codes > 0]] = table[codes[codes > 0] - 1]
        waiting = waiting[codes == 0]
    symbols[waiting] = np.frombuffer(file.read(), np.uint8)
    return symbols + centres[np.arange(size) // 256] if is_centred else symbols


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
