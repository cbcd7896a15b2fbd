"""Storage is one async interface to the files below a URL, on a local disk, on S3 or on any other fsspec backend.

The layers above see only `Storage`, and `open_storage` below is the one place that picks a backend for a URL:

    a path, or file://    LocalStorage     local.py, with buffered_io.py, direct_io.py, read_buffers.py, lookup_cache.py
    s3:// and s3a://      S3Storage        s3.py, with s3_client.py, s3_checksums.py, s3_parts.py and request_limit.py
    http:// and https://  HttpStorage      http_backend.py
    any other scheme      FsspecStorage    fsspec_backend.py, with fsspec_errors.py

A store that has an fsspec package works as it is. To give one a backend of its own, for speed or for atomic writes:

1. Subclass `Storage` in a new file. Its docstring in base.py lists the five methods to write, and each of those says
   what it must promise. fsspec_backend.py is the shortest example.
2. Add its scheme to `open_storage`. Import it there and not at the top, so that other URLs do not need its packages.
3. Add a URL of it to the `any_url` fixture in tests/conftest.py. tests/storage/test_storage.py then holds it to the
   same contract as the others.
4. If it takes credentials from environment variables that `portable_options` cannot spell out, list those in
   sidecar/storage_access.py.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from streamckpt.base.errors import MissingExtraError, UsageError
from streamckpt.storage.base import Block, Storage
from streamckpt.storage.local import UMASK_OPTION, LocalStorage, final_name
from streamckpt.storage.settings import InFlight, Pace, StorageSettings
from streamckpt.storage.urls import Url, absolute_url, is_local, scheme_of

__all__ = [
    "Block",
    "InFlight",
    "Pace",
    "Storage",
    "StorageOptions",
    "StorageSettings",
    "Url",
    "absolute_url",
    "final_name",
    "is_local",
    "open_storage",
]

StorageOptions = Mapping[str, Any] | None  # The user's `storage_options`, which go to the backend.


def open_storage(url: Url, options: StorageOptions, settings: StorageSettings) -> Storage:
    """The storage for a URL, with the backend that its scheme selects.

    Raises:
        UsageError: The URL or the options are invalid.
        MissingExtraError: The backend needs a package that is not installed.
    """
    url = absolute_url(url)
    if options is not None and not isinstance(options, Mapping):
        # Only the type is shown, since the value may hold credentials.
        raise UsageError(
            f"storage_options must be a dict of arguments for the fsspec backend, got a {type(options).__name__}."
        )
    options = dict(options or {})

    scheme = scheme_of(url)
    if scheme is None:  # A local path ignores all options but this one.
        return LocalStorage(url, {UMASK_OPTION: options.get(UMASK_OPTION)}, settings)
    if scheme in ("s3", "s3a"):
        return _open_s3(url, options, settings)
    if scheme in ("http", "https"):
        return _open_http(url, options, settings)
    return _open_fsspec(url, options, settings)


def _open_s3(url: str, options: dict[str, Any], settings: StorageSettings) -> Storage:
    try:
        from streamckpt.storage.s3 import S3Storage
    except ImportError as error:
        raise MissingExtraError(
            f"s3:// URLs need s3fs ({error}).",
            remedy="Install streamckpt's s3 extra, or run: pip install s3fs 'aiobotocore>=2.19'",
        ) from error
    return S3Storage(url, options, settings)


def _open_http(url: str, options: dict[str, Any], settings: StorageSettings) -> Storage:
    from streamckpt.storage.http_backend import HttpStorage

    return HttpStorage(url, options, settings)


def _open_fsspec(url: str, options: dict[str, Any], settings: StorageSettings) -> Storage:
    from streamckpt.storage.fsspec_backend import FsspecStorage

    return FsspecStorage(url, options, settings)
