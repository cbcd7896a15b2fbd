"""An object store over a local folder, as an fsspec backend with the bad habits of real ones.

It has no rename, copy or append. It caches listings, and a file that is closed or collected is published as it is.
"""

import io
import os
import secrets
from pathlib import Path

import fsspec
from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper

PROTOCOL, ASYNC_PROTOCOL = "mockstore", "mockasync"


class _Upload(io.BytesIO):
    def __init__(self, store, path):
        super().__init__()
        self.store, self.path = store, path

    def write(self, data):
        self.store.hook("write", self.path)
        return super().write(data)

    def close(self):
        if not self.closed:
            data = self.getvalue()
            super().close()
            self.store.publish(self.path, data)


class MockStore(fsspec.AbstractFileSystem):
    protocol = PROTOCOL
    root_marker = "/"

    def __init__(self, hook=None, **options):
        super().__init__(**options)
        self.hook = hook or (lambda call, path: None)

    def publish(self, path, data):
        temporary = Path(path).parent / f"~{secrets.token_hex(4)}"
        temporary.parent.mkdir(parents=True, exist_ok=True)
        temporary.write_bytes(data)
        temporary.replace(path)

    def ls(self, path, detail=True, **_):
        if path not in self.dircache:
            self.dircache[path] = [
                {"name": entry.path, "size": 0, "type": "directory" if entry.is_dir() else "file"}
                for entry in os.scandir(path)
                if not entry.name.startswith("~")
            ]
        return self.dircache[path] if detail else [entry["name"] for entry in self.dircache[path]]

    def cat_file(self, path, start=None, end=None, **_):
        self.hook("read", path)
        return Path(path).read_bytes()[start:end]

    def pipe_file(self, path, value, **_):
        self.hook("put", path)
        self.publish(path, value)

    def _open(self, path, mode="rb", **_):
        assert mode == "wb"
        return _Upload(self, path)

    def rm_file(self, path):
        os.remove(path)


class MockAsyncStore(AsyncFileSystemWrapper):
    """The same, through fsspec's own event loop, as the cloud backends are."""

    protocol = ASYNC_PROTOCOL
    root_marker = "/"

    def __init__(self, **options):
        super().__init__(MockStore(skip_instance_cache=True, **options), asynchronous=False)
        self.protocol = ASYNC_PROTOCOL

    def _open(self, path, mode, **_):
        return self.sync_fs._open(path, mode)

    def invalidate_cache(self, path=None):
        self.sync_fs.dircache.clear()


fsspec.register_implementation(PROTOCOL, MockStore, clobber=True)
fsspec.register_implementation(ASYNC_PROTOCOL, MockAsyncStore, clobber=True)
