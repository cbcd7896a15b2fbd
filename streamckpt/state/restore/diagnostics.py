"""The words in which a restore tells the user what does not fit, and what to do about it."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterable

from streamckpt.base.errors import StateMismatchError, warn
from streamckpt.base.text import list_some
from streamckpt.format.names import DATA_POSITION_KEY, RANDOM_STATE_KEY, EntryPath, Patterns, dotted, show_path
from streamckpt.state.restore.findings import Findings, Mismatch, OtherMismatch, TieMismatch
from streamckpt.state.restore.saved_tree import SavedTree

log = logging.getLogger("streamckpt")

_MOST_PREFIXES_TRIED = 64  # For a suggested rename. Each try is a pass over the saved names.

# By the field of `Findings` that each is about.
_WARNINGS = {
    "skipped": "Each rank saved its own of these on another layout, so on_resize='skip' left them as they are",
    "from_lowest_rank": "These differed between the ranks that saved them, and the lowest rank's copy was taken",
    "borrowed": "Some ranks saved none of these, and took another rank's",
    "random_not_restored": "The world size has changed, so this random state was left as it is",
    "random_of_other_layout": "The ranks divide the model in another way, so this random state was left as it is",
    "unseeded": "The checkpoint has the random state of fewer devices than the model uses, so none was set for",
    "in_plain_form": (
        "Neither the live state nor torch.serialization.add_safe_globals has the classes of these, so they came back "
        "as plain values"
    ),
    "in_another_class": (
        "Neither the live state nor torch.serialization.add_safe_globals has the classes of these, so they were given "
        "the class of the live value"
    ),
    "in_shards": "These are left out, since the ranks' shards were of different classes and make no full tensor",
    "not_finite": "These non-persistent buffers are not restored, and hold NaN",
    "omitted": "The checkpoint holds only trainable parameters, and lacks",
    "tied_to_excluded": "These are excluded, but change all the same, since they are tied to what is restored",
    "unwanted_imports": "Only the weights are restored, since the state has no place for the rest of this import",
    "order_inferred": "The order of parameters across stages is inferred from names; check it against `param_names` in",
}


def list_names(paths: Iterable[EntryPath]) -> str:
    """The first few of `paths`, with the entries that streamckpt adds by itself put in words."""
    return list_some(map(_name_for_user, paths))


def _name_for_user(path: EntryPath) -> str:
    if path == (DATA_POSITION_KEY,):
        return "the position in the data"
    if path[0] == RANDOM_STATE_KEY:
        return f"{path[-1]}'s global generator"
    return show_path(path)


def unused_patterns(saved: SavedTree, patterns: Patterns) -> list[str]:
    """The patterns that match no saved entry, nor any live one that they have been tried on."""
    if patterns:
        for node in saved.root.walk():
            patterns.match(node.path)  # It remembers which of them match.
    return patterns.unused()


def check_only(saved: SavedTree, only: Patterns) -> None:
    """Raises if a pattern of `only=` matches nothing."""
    unused = unused_patterns(saved, only)
    if unused:
        raise StateMismatchError(
            f"only names {list_some(unused)}, which matches no entry (after rename, if there is one).",
            remedy=saved.list_top_level(),
        )


def warn_about(findings: Findings, unused_excludes: Collection[str] = ()) -> None:
    for field, text in _WARNINGS.items():
        paths = getattr(findings, field)
        if paths:
            warn(f"{text}: {list_names(paths)}.")
    if findings.padding_dropped:
        names = list_names(findings.padding_dropped)
        log.warning("these were saved with more rows, and the last were dropped as padding: %s", names)
    if unused_excludes:
        warn(f"These patterns in exclude match no entry: {list_some(sorted(unused_excludes))}.")


def explain_mismatch(mismatch: Mismatch) -> str:
    """One line that says how an entry of a checkpoint does not fit, and what to do."""
    name = show_path(mismatch.path)
    if isinstance(mismatch, OtherMismatch):
        return f"{name} {mismatch.text}"
    if isinstance(mismatch, TieMismatch):
        return (
            f"{name} and {show_path(mismatch.tied_to)} are one tensor here, but were saved as two that differ. "
            "Untie them, or leave one out with exclude=[...]."
        )
    if mismatch.live_shape != mismatch.saved_shape:
        return (
            f"{name} has shape {mismatch.live_shape}, but {mismatch.saved_shape} was saved. "
            "Build it as it was, or leave it out with exclude=[...]."
        )
    return f"{name} is {mismatch.live_dtype}, but {mismatch.saved_dtype} was saved. Pass cast=True to convert it."


def explain_names(missing: list[EntryPath], unexpected: list[EntryPath], left_over: list[EntryPath]) -> list[str]:
    """Two lines: the names that only one side has, and a remedy. `left_over` are all saved names that nothing takes."""
    lists = []
    if missing:
        lists.append(f"Not in the checkpoint: {list_names(missing)}.")
    if unexpected:
        lists.append(f"Not in the state: {list_names(unexpected)}.")

    renames = []
    for top_key in dict.fromkeys(path[0] for path in missing):
        rename = _suggest_rename([path for path in missing if path[0] == top_key], left_over)
        if rename is not None:
            renames.append(rename)
    remedy = "Use exclude=[...] or strict=False to go without them."
    if renames:
        # An optimizer's names contain its model's, and are renamed with them. So the shortest rename mends both.
        shortest = min(map(repr, renames), key=len)
        remedy = f"Pass rename={shortest}."
    return [" ".join(lists), remedy]


def _suggest_rename(missing: list[EntryPath], left_over: list[EntryPath]) -> dict[str, str] | None:
    """One change of prefix that turns `left_over` names into exactly the missing ones, if there is one."""
    missing_names = list(map(dotted, missing))
    saved_names = list(dict.fromkeys(map(dotted, left_over)))
    parts = missing_names[0].split(".")
    for length in range(1, len(parts) + 1):
        new_prefix = ".".join(parts[:length])
        suffix = "".join(f".{part}" for part in parts[length:])
        if (length > 1 and not suffix) or not all(_is_below(name, new_prefix) for name in missing_names):
            break
        # A saved name that ends as the first missing one does shows what the old prefix might be.
        if suffix:
            old_prefixes = [name.removesuffix(suffix) for name in saved_names if name.endswith(suffix)]
        else:
            old_prefixes = [name for name in saved_names if "." not in name]
        for old_prefix in old_prefixes[:_MOST_PREFIXES_TRIED]:
            below_old_prefix = {name for name in saved_names if _is_below(name, old_prefix)}
            if below_old_prefix == {old_prefix + name.removeprefix(new_prefix) for name in missing_names}:
                return {old_prefix: new_prefix}
    return None


def _is_below(name: str, prefix: str) -> bool:
    return name == prefix or name.startswith(f"{prefix}.")
