"""An `output_dir` that is a URL. transformers takes it for a path, and would make a local folder such as `s3:`."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import fsspec
import transformers

from streamckpt.storage import StorageOptions
from streamckpt.storage.urls import scheme_of


def is_remote(output_dir: object) -> bool:
    return isinstance(output_dir, str) and scheme_of(output_dir) is not None


class UrlAwareTrainer(transformers.Trainer):
    """transformers' Trainer, whose methods that write to `output_dir` upload their files if that is a URL."""

    _output_storage_options: StorageOptions = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # The position of the arguments depends on the next base class.
        given = [each for each in (*args, *kwargs.values()) if isinstance(each, transformers.TrainingArguments)]
        if not given or not is_remote(given[0].output_dir):
            super().__init__(*args, **kwargs)
            return
        url = given[0].output_dir
        with _in_scratch_folder(given[0]):
            super().__init__(*args, **kwargs)
        self.args.output_dir = url  # TRL's trainers may have made arguments of their own.

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        if output_dir not in (None, self.args.output_dir):
            super().save_model(output_dir, *args, **kwargs)
            return
        with self._uploading():
            super().save_model(self.args.output_dir, *args, **kwargs)

    def save_state(self) -> None:
        with self._uploading():
            super().save_state()

    def save_metrics(self, *args: Any, **kwargs: Any) -> None:
        with self._uploading("all_results.json"):
            super().save_metrics(*args, **kwargs)

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        with self._uploading():
            super().create_model_card(*args, **kwargs)

    @contextlib.contextmanager
    def _uploading(self, *updated: str) -> Iterator[None]:
        """Uploads what is written to a remote `output_dir` meanwhile. The `updated` files are downloaded first."""
        if not is_remote(self.args.output_dir):
            yield
            return
        if self.args.push_to_hub:  # A push takes its files from a local folder of that name.
            Path(self.args.output_dir or "").mkdir(parents=True, exist_ok=True)
            yield
            return
        remote, root = fsspec.url_to_fs(self.args.output_dir, **(self._output_storage_options or {}))
        with _in_scratch_folder(self.args) as folder:
            for name in updated:
                if self.is_world_process_zero() and remote.isfile(f"{root}/{name}"):
                    remote.get_file(f"{root}/{name}", str(folder / name))
            yield
            for path in sorted(filter(Path.is_file, folder.rglob("*"))):
                target = f"{root}/{path.relative_to(folder).as_posix()}"
                if "file" in remote.protocol:  # Only a file system needs folders.
                    remote.makedirs(target.rpartition("/")[0], exist_ok=True)
                remote.put_file(str(path), target)


@contextlib.contextmanager
def _in_scratch_folder(args: Any) -> Iterator[Path]:
    """Makes `output_dir` a temporary folder. It has the URL's last name, after which the hub's repository is named."""
    url = args.output_dir
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, Path(url).name)
        folder.mkdir(exist_ok=True)
        args.output_dir = str(folder)
        try:
            yield folder
        finally:
            args.output_dir = url
