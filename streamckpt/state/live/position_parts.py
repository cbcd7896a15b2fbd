"""The parts of a stored position that let it carry over to another world size or batch size."""

from __future__ import annotations

from typing import Any, Literal, TypedDict

# The names of two small values below the position's own entry. The commit notes whether ranks differ in each, so a
# restore learns that without reading every rank's receipt.
COMMON = "common"  # The epoch, the dealing and the counts.
DIGEST = "digest"  # A digest of the loader's own state, or of its opening.

# "distributed": a map-style DataLoader with a DistributedSampler.
# "ordered": a map-style DataLoader with one of torch's other samplers.
# "cursor": a loader whose own state says where it is.
# "opaque": the same, but that state is known to hold only for the ranks and the batch size that saved it.
# "stream": any other. All that is known of it is the batches that it gives.
LoaderKind = Literal["distributed", "ordered", "cursor", "opaque", "stream"]


class Dealing(TypedDict):
    """How a loader deals its data out. It has nothing that depends on the rank.

    Attributes:
        kind: What sort of loader it is.
        batch_size: That of the DataLoader which it is or wraps, if any.
        replicas: The `num_replicas` of the DistributedSampler in it, if any.
        order: The settings that the sampler's order follows from, if they are known.
        interleaved: Whether several workers take turns at an iterable dataset.
    """

    kind: LoaderKind
    batch_size: int | None
    replicas: int | None
    order: list[Any] | None
    interleaved: bool


class RowCount(TypedDict):
    """The rows that one rank has taken in an epoch. `RowCounter` describes the fields."""

    rows: int
    batch_rows: int | None
    opening: bytes


class Origin(TypedDict):
    """The other world size that a position comes from. The rest of that position is the lowest rank's.

    Attributes:
        ranks: How many ranks' streams there were. It is 1 if all had the same.
        openings: The openings of the first of them, if the loader's rows were counted.
    """

    ranks: int
    openings: list[bytes]
