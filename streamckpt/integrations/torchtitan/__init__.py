"""A checkpoint manager for torchtitan, which a recipe selects in place of torchtitan's own."""

from __future__ import annotations

from importlib import metadata

from streamckpt.base.errors import MissingExtraError, warn

__all__ = ["CheckpointManager"]

_RELEASE = (0, 4)


def _check_release() -> None:
    """torchtitan changes the interface of a manager with each release."""
    wanted = ".".join(map(str, _RELEASE))
    try:
        version = metadata.version("torchtitan")
    except metadata.PackageNotFoundError:
        raise MissingExtraError(
            "torchtitan is not installed.", remedy="Install streamckpt's torchtitan extra, or your checkout with pip."
        ) from None
    release = tuple(map(int, version.split(".")[:2]))
    if release < _RELEASE:
        raise MissingExtraError(
            f"This checkpoint manager is for torchtitan {wanted}, but {version} is installed.",
            remedy="Upgrade torchtitan, or put its ModelWrapper and its optimizers into a streamckpt.Checkpointer.",
        )
    if release > _RELEASE:
        warn(f"This checkpoint manager is for torchtitan {wanted}, and is not tested with {version}. Try a resume.")


_check_release()

from streamckpt.integrations.torchtitan.manager import CheckpointManager  # noqa: E402
