"""Writing the files of an export so that a failure keeps the earlier export.

No file of the earlier export is touched until all new ones are whole. Until then those wait in a hidden folder.
"""

from __future__ import annotations

import contextlib
import posixpath
from collections.abc import Callable, Iterable

from streamckpt.base.errors import CheckpointError, CheckpointNotFoundError, StorageError
from streamckpt.base.text import first_line
from streamckpt.engine.write.single_process import refuse_if_any
from streamckpt.storage import Storage, final_name
from streamckpt.storage.base import BlockSource

_STAGING_FOLDER = ".streamckpt-merge"

# The content of each file by its name, in the order of writing. The last one makes the export complete.
OutputFiles = dict[str, bytes | BlockSource]
# Picks the files of an earlier export from the names in a folder. Those that make it complete come first.
FindEarlier = Callable[[list[str]], list[str]]


async def write_file(out: Storage, name: str, content: BlockSource, *, overwrite: bool) -> None:
    """Writes an export that is one file, in a folder that may hold anything else."""
    if overwrite and out.replaces_atomically:
        await out.stream(name, content)  # This needs no permission to list the folder.
        return
    await write_files(out, {name: content}, lambda names: [name] if name in names else [], overwrite=overwrite)


async def write_files(
    out: Storage, files: OutputFiles, find_earlier: FindEarlier, *, overwrite: bool, other_folders: Iterable[str] = ()
) -> None:
    """Writes an export, and removes the files of an earlier one. Without `overwrite`, any such file is an error.

    Those are looked for in the folders that get a new file, and in `other_folders`.
    """
    folders = folders_of(files) | set(other_folders)
    present = await list_present(out, folders)
    earlier = find_earlier(present)
    if not overwrite:
        refuse_if_any(out, earlier)
    if _STAGING_FOLDER in present:
        await _remove_leftovers(out, folders, find_earlier)
    if not earlier:
        await _write_all_or_none(out, files)
        return

    unchanged = await _find_unchanged(out, files)
    files = {name: content for name, content in files.items() if name not in unchanged}
    earlier = [name for name in earlier if name not in unchanged]
    replaces_one_file = len(files) == 1 and earlier == list(files)
    if replaces_one_file and out.replaces_atomically:
        await _write(out, earlier[0], files[earlier[0]])
        return

    await _write_all_or_none(out, {_staged(name): content for name, content in files.items()})
    await _swap(out, earlier, files)


def folders_of(names: Iterable[str]) -> set[str]:
    """The subfolders that files of these names lie in."""
    return set(map(posixpath.dirname, names)) - {""}


async def list_present(out: Storage, subfolders: set[str], prefix: str = "") -> list[str]:
    """The names in a folder, and in some of its subfolders."""
    present = await out.list(prefix.rstrip("/"))
    for folder in sorted(subfolders):
        if folder.partition("/")[0] in present:
            present += [f"{folder}/{name}" for name in await out.list(prefix + folder)]
    return present


def _staged(name: str) -> str:
    return f"{_STAGING_FOLDER}/{name}"


async def _remove_leftovers(out: Storage, folders: set[str], find_earlier: FindEarlier) -> None:
    """Deletes what a killed merge to this output has staged. A merge to another file of the folder keeps its own."""
    for name in await list_present(out, folders, _staged("")):
        if find_earlier([final_name(name)]):
            await out.delete(_staged(name))


async def _find_unchanged(out: Storage, files: OutputFiles) -> set[str]:
    """The small files, such as configs, that are there already. The last file never counts: it must appear last."""
    unchanged = set()
    for name, content in list(files.items())[:-1]:
        if isinstance(content, bytes):
            with contextlib.suppress(CheckpointNotFoundError):
                if await out.read(name, 0, len(content) + 1) == content:
                    unchanged.add(name)
    return unchanged


async def _write(out: Storage, key: str, content: bytes | BlockSource) -> None:
    if isinstance(content, bytes):
        await out.put(key, content)
    else:
        await out.stream(key, content)


async def _write_all_or_none(out: Storage, files: OutputFiles) -> None:
    """Writes files that are not there yet. After a failure it removes them again, if storage still answers."""
    written = []
    try:
        for key, content in files.items():
            await _write(out, key, content)
            written.append(key)
    except BaseException:
        with contextlib.suppress(CheckpointError):
            for key in reversed(written):
                await out.delete(key)
        raise


async def _swap(out: Storage, earlier: list[str], staged_names: Iterable[str]) -> None:
    """Puts the staged files in the place of the earlier ones. Meanwhile the folder does not look complete."""
    try:
        for name in earlier:
            await out.delete(name, durably=True)
        for name in staged_names:
            await out.move(_staged(name), name)
    except CheckpointError as error:
        raise StorageError(
            f"The new export is written, but not all of it is in place. {first_line(error)}",
            remedy=f"Merge again with overwrite=True (--overwrite). Until then, the rest of the new export is in "
            f"{out.show(_STAGING_FOLDER)}.",
        ) from error
