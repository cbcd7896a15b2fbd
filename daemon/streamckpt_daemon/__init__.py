"""streamckpt's sidecar. It takes each rank's arena by descriptor, and runs the same engine as the trainer's thread."""

import os

# NumPy would start a thread for each core, and the codec does no linear algebra.
os.environ["OPENBLAS_NUM_THREADS"] = "1"
