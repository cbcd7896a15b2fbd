"""The public exceptions and warning, and the record in which an error travels between processes.

Each exception also derives from the built-in one that fits it, so `except FileNotFoundError` works as expected.
"""

from __future__ import annotations

import contextlib
import inspect
import logging
import os
import warnings
from pathlib import Path

import msgspec

_MAX_FAILURE_CHARACTERS = 8000
# A warning points at none of these files. A context manager that decorates a function is called through contextlib.
_INNER_FILES = (str(Path(__file__).parents[1]) + os.sep, contextlib.__file__)


class CheckpointError(Exception):
    """The base class of every error that streamckpt raises.

    Its message is the reason, and then the remedy on a new line. The message of an error that began on another rank
    starts with `On rank N:`. If that error was none of streamckpt's, it arrives as this class itself, and its reason
    starts with the name of the original type.

    Args:
        *args: The reason, as for any exception.
        path: The entry or the file that the reason names.
        remedy: What to do about it.

    Attributes:
        reason: What went wrong.
        remedy: What to do about it, or None.
        path: The entry or the file that the reason names, where this rank knows it, or None.
        rank: The rank on which it went wrong, or None if that was this rank or all ranks alike.

    Example:
        try:
            streamckpt.load("runs/no-such-run")
        except streamckpt.CheckpointError as error:
            print("What went wrong:", error.reason)
            print("What to do:", error.remedy)
    """

    def __init__(self, *args: object, path: str | None = None, remedy: str | None = None) -> None:
        super().__init__(*args)
        self.reason = Exception.__str__(self)
        self.remedy = remedy
        self.path = path
        self.rank: int | None = None

    def __str__(self) -> str:
        if self.rank is None:
            return _message_of(self)
        return f"On rank {self.rank}: {_message_of(self)}"


class CheckpointNotFoundError(CheckpointError, FileNotFoundError):
    """The run, step or bucket does not exist.

    It is raised by calls that need a checkpoint, such as `load`, `merge`, `verify` and `resume(step=N)`. Check the URL,
    and list the steps that exist with `checkpoints`. A bucket must be created before the first save.
    """


class CheckpointExistsError(CheckpointError, FileExistsError):
    """Writing would replace something that is already there.

    It is raised when a job that did not resume saves at or below the run's latest step, and when `merge` finds an
    earlier output. Resume first, choose another URL, or pass `overwrite=True`.
    """


class CorruptCheckpointError(CheckpointError, ValueError):
    """A file of a checkpoint is missing, is malformed or fails its checksum.

    `resume()` falls back to an earlier checkpoint by itself, and raises this only if none loads. `load` and
    `resume(step=N)` never fall back. Find an intact step with `verify`, or put the file back from a copy.
    """


class FormatVersionError(CheckpointError, ValueError):
    """The checkpoint was written in a newer format than this version reads.

    Upgrade streamckpt. `resume()` does not fall back to an older checkpoint, since that would lose progress silently.
    """


class StorageError(CheckpointError, OSError):
    """Storage failed, and retrying did not help.

    It is raised when throttling, server errors or broken connections outlast the retries, and at once when a disk is
    full. Check the URL, that the storage is up, and that it has space. Earlier checkpoints are unharmed.
    """


class StorageAccessError(StorageError, PermissionError):
    """Storage refused access, or no credentials were found.

    It is raised at once, without retries. Check the folder's permissions, or the credentials and `storage_options`.
    On S3, a job must be allowed to put, get, list and delete objects.
    """


class MissingExtraError(CheckpointError, ImportError):
    """An optional package is not installed, or has a version that is not supported.

    It is raised for a URL whose backend is missing, such as `s3://` without s3fs, and by an integration whose framework
    is missing. Install the package or the extra that the message names.
    """


class UnsupportedValueError(CheckpointError, TypeError):
    """The state holds a value that cannot be stored exactly.

    Nothing is pickled, so a save raises this for an object of an unknown type. Use plain values, give the object
    `state_dict` and `load_state_dict` methods, or leave it out with `exclude=[...]`.
    """


class StateMismatchError(CheckpointError, ValueError):
    """Names, shapes or dtypes differ between the checkpoint and the live state.

    A restore raises it, and lists the differences. If they are intended, use `rename` for changed names, `cast=True`
    for changed dtypes, and `only`, `exclude` or `strict=False` for entries that one side lacks.
    """


class ReplicaMismatchError(CheckpointError, ValueError):
    """A tensor that should be equal on several ranks differs between them.

    The save fails, since storing one copy would lose the others. Declare the tensor's sharding with `layouts={...}`, or
    list it in `per_rank=[...]` if each rank is meant to have its own. If neither applies, the replicas have diverged.
    """


class LayoutError(CheckpointError, ValueError):
    """A `Layout` is invalid, or the shards of a tensor do not cover it exactly once.

    Save from every rank that holds a part of the tensor. Check that each layout fits its rank's local tensor, and that
    the shards of any two ranks are either equal or disjoint.
    """


class ResizeError(CheckpointError, ValueError):
    """The checkpoint holds per-rank state that has no meaning on this world size or layout.

    A restore raises it for state that differed between ranks, or that `per_rank` matched. `batches` raises it for a
    position in the data that does not carry over. Use the setup that saved it, or pass `on_resize="skip"` to leave
    those entries as they are.
    """


class RankMismatchError(CheckpointError, RuntimeError):
    """The ranks disagree about the call, the step or the run's folder.

    All ranks must make the same calls in the same order, and name the same run on storage that they share. Pass
    `group="local"` for a call that one rank makes alone.
    """


class CheckpointTimeoutError(CheckpointError, TimeoutError):
    """Another rank or the storage did not answer within `timeout`.

    Look at the logs of the rank that the message names, or check the storage. If it is only slow, raise `timeout`.
    """


class SupersededError(CheckpointError, RuntimeError):
    """A newer job has taken over the run, so this job can save no more.

    It is raised when two jobs use one URL, as when a scheduler restarts a job whose old processes still run. Stop the
    older job, or give each a run of its own.
    """


class HostMemoryError(CheckpointError, MemoryError):
    """The host or its cgroup has too little free memory.

    A save stages a copy of each rank's part of the state in host memory, and raises this if that does not fit. Give the
    job more memory, or save less with `exclude` or `trainable_only`.
    """


class DaemonError(CheckpointError, ConnectionError):
    """The sidecar cannot be reached on entry, or refuses this process.

    Check the socket's path and `streamckpt-daemon status`, and that both sides run the same release of streamckpt. Or
    pass `daemon=False` to write from a background thread.
    """


class UsageError(CheckpointError, ValueError):
    """An argument is invalid, or the call is not allowed at this point.

    The message says what was expected. Correct the calling code, since the same call would fail again.
    """


class CheckpointWarning(UserWarning):
    """Something was left unsaved or unrestored, or a slower path was taken.

    It is issued where training can go on, as when `resume()` passes over a damaged checkpoint. Read the message, and
    use the `warnings` module to silence one that you expect, or to make them all errors.

    Example:
        import warnings

        warnings.simplefilter("error", streamckpt.CheckpointWarning)
    """


_ERRORS_BY_NAME = {
    name: value for name, value in globals().items() if isinstance(value, type) and issubclass(value, CheckpointError)
}

# Tracebacks and pickles name these classes as users import them.
for _public_class in [*_ERRORS_BY_NAME.values(), CheckpointWarning]:
    _public_class.__module__ = "streamckpt"


class Failure(msgspec.Struct, frozen=True):
    """An error as plain data, which can be sent to another process or stored in a receipt.

    Its fields are part of the stored format and of the sidecar's protocol. They do not carry the error's `path`.
    """

    rank: int  # The rank on which the error began.
    type: str  # The name of one of the classes above. It is looked up there, and never imported.
    message: str  # The reason, and then the remedy on a new line.

    @classmethod
    def from_error(cls, error: BaseException, rank: int) -> Failure:
        """The record of `error`, raised on `rank`. An error that came from another rank keeps that rank."""
        name = type(error).__name__
        message = str(error)
        if isinstance(error, CheckpointError):
            message = _message_of(error)
            if error.rank is not None:
                rank = error.rank
        # A file name can bring lone surrogates along, which JSON cannot hold.
        message = message[:_MAX_FAILURE_CHARACTERS].encode(errors="backslashreplace").decode()
        if _ERRORS_BY_NAME.get(name) is type(error):
            return cls(rank, name, message)
        return cls(rank, CheckpointError.__name__, f"{name}: {message}")

    def error(self, *, name_rank: bool = True) -> CheckpointError:
        """The error to raise for this record. Its message begins with the rank if `name_rank` is true."""
        error_class = _ERRORS_BY_NAME.get(self.type, CheckpointError)
        reason, _, remedy = self.message.partition("\n")
        error = error_class(reason, remedy=remedy or None)
        if name_rank:
            error.rank = self.rank
        return error


def _message_of(error: CheckpointError) -> str:
    """The error's message, without its rank."""
    return join_lines(error.reason, error.remedy)


def join_lines(*lines: str | None) -> str:
    """The given lines as one text, leaving out those that are empty or None."""
    return "\n".join(line for line in lines if line)


def warn(message: str) -> None:
    """Issues a `CheckpointWarning` that points at the innermost calling line outside this package."""
    frame = inspect.currentframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(_INNER_FILES):
        frame = frame.f_back
        level += 1
    warnings.warn(message, CheckpointWarning, stacklevel=level)


def warn_in_background(message: str) -> None:
    """Like `warn`, but never raises: a filter that turns warnings into errors must not cost a save."""
    try:
        warn(message)
    except CheckpointWarning:
        logging.getLogger("streamckpt").warning("%s", message)


class WarnOnce:
    """Gives each warning once. Two are the same if their headlines are, whatever the details."""

    def __init__(self) -> None:
        self._headlines: set[str] = set()

    def __call__(self, headline: str, detail: str) -> None:
        if headline not in self._headlines:
            self._headlines.add(headline)
            warn_in_background(headline + detail)
