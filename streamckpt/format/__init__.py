"""Pure data: what the files of a checkpoint hold. docs/format.md is the specification."""
