"""Arena bytes to and from a run. Nothing here imports torch or talks to another rank, except through storage."""
