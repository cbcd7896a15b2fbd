"""Against the real frameworks. `make test-integrations` installs them and runs these."""

import os
import sys

from tests.support import forks

# DeepSpeed compiles its CPU collectives with the ninja beside this interpreter.
os.environ.update(DS_ACCELERATOR="cpu", PATH=f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}")
forks.preload("deepspeed", "lightning.pytorch", "megatron.core.models.gpt", "peft", "transformers.trainer")
