"""The guards with which the importers read files that anyone may have written.

No pickle may run code, no index may lead out of its folder, and bad bytes end in a `CheckpointError`.
"""

from __future__ import annotations

import contextlib
import json
import pickle
import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

from streamckpt.base.errors import CheckpointError, CorruptCheckpointError, UnsupportedValueError
from streamckpt.base.text import printable
from streamckpt.convert.importers.paths import SourcePath

# How torch's restricted loader names a class or function that it refuses.
_REFUSED_NAME = re.compile(r"GLOBAL (\S+)")
_MAX_REASON_LENGTH = 200


@contextlib.contextmanager
def reading_as(path: SourcePath, kind: str) -> Iterator[None]:
    """Turns any error in the block into a `CheckpointError` that says that `path` is not `kind`.

    It catches so much because each parser rejects bad bytes in its own way.
    """
    try:
        yield
    except CheckpointError:
        raise
    except pickle.UnpicklingError as error:
        refused = _REFUSED_NAME.search(str(error))
        if refused:
            raise unsafe_pickle_error(path, refused[1]) from None
        raise CorruptCheckpointError(
            f"{path} is not {kind} that the restricted loader reads.",
            remedy="It may be damaged, or be TorchScript or a pickle of protocol 4 or later.",
        ) from None
    except Exception as error:
        raise CorruptCheckpointError(f"{path} cannot be read as {kind} ({describe_error(error)}).") from None


def describe_error(error: Exception) -> str:
    """A parser's error as a short text that is safe to show."""
    return printable(f"{type(error).__name__}: {error}"[:_MAX_REASON_LENGTH])


def unsafe_pickle_error(path: SourcePath, needed_name: str) -> UnsupportedValueError:
    """The error for a pickle that names a class or function which is not known to be harmless."""
    return UnsupportedValueError(
        f"{path} is a pickle that needs {printable(needed_name)}, and loading that could run any code.",
        remedy="If you trust it, load it yourself and pass its tensors and plain values to streamckpt.save.",
    )


def path_inside(folder: SourcePath, name: object) -> SourcePath:
    """Returns the path of a file that an index in `folder` names. Raises if the name leads out of the folder."""
    if not isinstance(name, str) or not name or name.startswith("/") or ".." in PurePosixPath(name).parts:
        raise CorruptCheckpointError(f"{folder} names a file outside itself.")
    return folder / name


def read_json(path: SourcePath) -> dict[str, Any]:
    """Returns the JSON object in a file."""
    with reading_as(path, "JSON"):
        return dict(json.loads(path.read_all()))
