"""The entry `data`: each rank's position in Lightning's training loaders."""

from __future__ import annotations

from typing import Any, Literal, TypedDict

from streamckpt.state.live import data_position
from streamckpt.state.live.data_position import LightningPosition, RandomPoint
from streamckpt.state.values.containers import is_stateful


class EpochBoundary(TypedDict):
    """What is stored of one rank's loaders between two epochs.

    Attributes:
        now: The random states at the save.
        states: Each loader's own state. None if some keep none, or if the next epoch gets new loaders.
        is_exhausted: Whether Lightning has read past their end, as it does where they have no length.
        loaded_in_epoch: The epoch in which Lightning last asked for the loaders.
    """

    now: RandomPoint
    states: list[Any] | None
    is_exhausted: bool
    loaded_in_epoch: int


def is_restored(saved: LightningPosition | EpochBoundary | None) -> bool:
    """Whether a resume has brought it back. With `on_resize="skip"`, its containers may come without their values."""
    return saved is not None and bool(saved.get("now")) and "torch" in saved["now"][0]


class PositionTracker:
    """Notes and restores the position of Lightning's training loaders. `Fit` calls it at each point of an epoch.

    `LightningPosition` describes those points: "iter", "first" and "now".
    """

    def __init__(self, loop: Any) -> None:
        self._loop = loop
        self._points: LightningPosition = {}
        self._states_before_batch: list[Any] | None = None
        self._resumed: LightningPosition | None = None
        self._resumed_boundary: EpochBoundary | None = None

    def position(self) -> LightningPosition:
        self.pass_point("now")
        states = self._states_before_batch if self._fetches_ahead() else self._own_states()
        return {**self._points, "states": states}

    def resume_from(self, position: LightningPosition) -> None:
        """Starts a resume, which goes on as Lightning starts the epoch, and ends with `finish_resume`."""
        self._resumed = position

    @property
    def is_resuming(self) -> bool:
        return self._resumed is not None

    def pass_point(self, name: Literal["iter", "first", "now"]) -> None:
        """Notes the random states at this point of the epoch. During a resume, it first sets them to what they were."""
        generators = self._generators()
        if self._resumed is not None:
            data_position.rewind_to(self._resumed[name], generators)
        self._points[name] = data_position.note_random_point(generators)

    def load_resumed_states(self) -> None:
        """During a resume, gives the loaders their own states, if they have saved any."""
        if self._resumed is None or not self._resumed["states"]:
            return
        for loader, state in zip(self._loaders(), self._resumed["states"], strict=True):
            data_position.load_own_state(loader, state)

    def before_first_batch(self) -> None:
        self.pass_point("first")
        self._states_before_batch = None

    def before_batch(self) -> None:
        """Notes the loaders' states if Lightning fetches ahead. At the next save they will be one batch too far."""
        if self._fetches_ahead() and self._are_stateful():
            self._states_before_batch = self._own_states()

    def finish_resume(self, fetcher: Any) -> None:
        """Skips the batches that were used, unless the loaders have their own states."""
        if self._resumed is not None and not self._resumed["states"]:
            used = self._loop.epoch_loop.batch_progress.current.ready
            fetcher.fetched -= used  # Lightning has counted them already, and the fetcher is about to count them again.
            batches = iter(fetcher.__next__, None)  # iter(fetcher) would start the epoch anew.
            data_position.skip_batches(batches, used)
        self.pass_point("now")
        self._resumed = None

    # Between two epochs. There is no position then, but the loaders' states decide the order of the next epoch.

    def boundary(self) -> EpochBoundary:
        self.pass_point("now")
        return EpochBoundary(
            now=self._points["now"],
            states=None if self._loop._should_reload_train_dl else self._own_states(),
            is_exhausted=self._fetches_ahead(),
            loaded_in_epoch=self._loop._last_train_dl_reload_epoch,
        )

    def resume_from_boundary(self, boundary: EpochBoundary) -> None:
        """Starts a resume, which goes on as Lightning sets up, and ends with `before_next_epoch`."""
        self._resumed_boundary = boundary

    def before_set_up(self) -> None:
        """Gives the loaders their states, so that the set-up's iterator is like the one that the last epoch left."""
        boundary = self._resumed_boundary
        if boundary is not None and not boundary["is_exhausted"]:
            self._load_boundary_states(boundary)

    def after_set_up(self) -> None:
        """Undoes what the set-up has drawn from the loaders' generators, and keeps to the schedule of reloads."""
        boundary = self._resumed_boundary
        if boundary is None:
            return
        generators = self._generators()
        _, saved_generators = boundary["now"]
        if list(map(type, generators)) == list(map(type, saved_generators)):  # A later stage may have other loaders.
            data_position.rewind_to(boundary["now"], generators)
        self._loop._last_train_dl_reload_epoch = boundary["loaded_in_epoch"]

    def before_next_epoch(self) -> None:
        """Gives the loaders their states if they had run out. The next `iter()` then begins an epoch by itself."""
        boundary = self._resumed_boundary
        self._resumed_boundary = None
        if boundary is not None and boundary["is_exhausted"]:
            generators = self._generators()
            point = data_position.note_random_point(generators)
            self._load_boundary_states(boundary)  # A loader may get to its end by reading the dataset again.
            data_position.rewind_to(point, generators)

    def _load_boundary_states(self, boundary: EpochBoundary) -> None:
        states = boundary["states"]
        if states and self._are_stateful() and len(states) == len(self._loaders()):
            for loader, state in zip(self._loaders(), states, strict=True):
                data_position.load_own_state(loader, state, make_iterator=boundary["is_exhausted"])

    def _generators(self) -> list[Any]:
        return [generator for loader in self._loaders() for generator in data_position.generators_of(loader)]

    def _loaders(self) -> list[Any]:
        return list(self._loop._combined_loader.flattened)

    def _fetches_ahead(self) -> bool:
        """Whether Lightning fetches one batch ahead of the one in use, as it does for loaders that have no length."""
        return bool(self._loop.max_batches == float("inf"))

    def _are_stateful(self) -> bool:
        return all(map(is_stateful, self._loaders()))

    def _own_states(self) -> list[Any] | None:
        """The loaders' own states, or None unless all of them keep one."""
        if not self._are_stateful():
            return None
        return [loader.state_dict() for loader in self._loaders()]
