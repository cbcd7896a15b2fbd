"""What some of Lightning's own callbacks need for a resume, beyond their `load_state_dict`.

Lightning restores a callback before `on_fit_start`, and mostly at an epoch's end. We do it after that hook, and at any
step.
"""

from __future__ import annotations

from typing import Any

from lightning.pytorch import callbacks

from streamckpt.base.text import list_some, printable
from streamckpt.integrations.lightning.notices import tell


class ShippedCallbacks:
    """Sees to them during one resume. Make it before that begins, and call its methods in their order."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._module = trainer.lightning_module
        self._accumulation: int | None = None
        self._refrozen: dict[str, Any] = {}
        self._frozen: dict[str, Any] = {}
        if self._of_class(callbacks.BaseFinetuning):
            self._frozen = {name: each for name, each in self._module.named_parameters() if not each.requires_grad}
        for detection in self._of_class(callbacks.SpikeDetection):
            vars(detection).setdefault("running", detection.running_mean)  # Its load uses a name that it never sets.

    def after_restore(self, records: dict[str, Any]) -> None:
        trainer = self._trainer
        for stopping in self._of_class(callbacks.EarlyStopping):
            if stopping.stopping_reason.value:  # 0 is NOT_STOPPED.
                trainer.should_stop = True  # Otherwise each restart would train a little more.
        for timer in self._of_class(callbacks.Timer):
            timer.on_fit_start(trainer, self._module)  # It stops a run whose time is up.
        if self._of_class(callbacks.GradientAccumulationScheduler):
            self._accumulation = records["accumulate_grad_batches"]  # The callback acts only as an epoch starts.
        for finetuning in self._of_class(callbacks.BaseFinetuning):
            finetuning._restarting = False  # The resume has added the parameter groups.
        # It has also unfrozen their parameters. Lightning's own resume leaves them as the callback's set-up did.
        self._refrozen = {name: each for name, each in self._frozen.items() if each.requires_grad}
        for parameter in self._refrozen.values():
            parameter.requires_grad_(False)

    def after_train_start(self) -> None:
        if self._accumulation:
            self._trainer.accumulate_grad_batches = self._accumulation

    def at_first_epoch(self, *, is_under_way: bool) -> None:
        """If the epoch `is_under_way`, Lightning has not called `on_train_epoch_start`."""
        if is_under_way:
            for averaging in self._of_class(callbacks.StochasticWeightAveraging):
                self._reenter_epoch(averaging)
        still_frozen = [name for name, each in self._refrozen.items() if not each.requires_grad]
        if still_frozen:
            tell(
                self._trainer,
                f"The run had unfrozen {list_some(map(printable, still_frozen))}, which are frozen again: Lightning's "
                "fine-tuning callbacks do not unfreeze after a resume. To go on training them, call "
                "BaseFinetuning.make_trainable on their module in on_train_start, if their epoch has come.",
            )

    def _reenter_epoch(self, averaging: Any) -> None:
        """Has it swap its scheduler in, or go on with the extra epoch for batch norms. It averages no epoch twice."""
        statistics = {name: buffer.clone() for name, buffer in self._module.named_buffers()}
        averaging.on_train_epoch_start(self._trainer, self._module)
        if averaging.momenta:  # It has reset the batch norms, which the saved run had done before its save.
            for name, buffer in self._module.named_buffers():
                buffer.copy_(statistics[name])

    def _of_class(self, cls: type) -> list[Any]:
        return [callback for callback in self._trainer.callbacks if isinstance(callback, cls)]
