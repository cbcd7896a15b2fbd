"""The nodes of a state: containers, which are split into entries, stateful objects, and plain values."""

from __future__ import annotations

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from streamckpt.base.errors import UnsupportedValueError, UsageError
from streamckpt.format.typed import NAMED_TUPLE, OBJECT, TENSOR, Typed, without_notes
from streamckpt.format.value_types import FACTORIES, factory_name
from streamckpt.format.values import MAX_DEPTH
from streamckpt.state.compat import torch_private
from streamckpt.state.tensors.bits import ORDINARY_TYPES
from streamckpt.state.tensors.shards import PlacedTensor, is_dense
from streamckpt.state.values import module_metadata, randomness, special_tensors, typed
from streamckpt.state.values.container_types import (
    ATTRIBUTES_KEY,
    CONTAINER_TYPES,
    KINDS_WITH_FIELDS,
    SCALAR_TYPES,
    SEQUENCE_TYPES,
    is_container,
    items_of,
    values_in,
)

ABSENT: Any = object()  # Stands where the live state has nothing, not even None.
_MAX_SPLIT_DICT_SIZE = 1000  # A larger dict of plain values is stored as one entry.
SEQUENCE_NAMES = [cls.__name__ for cls in SEQUENCE_TYPES]
# The type of the container, and the key of its one item, that stands for a DTensor whose shards are each rank's own.
LOCAL_SHARD = "local_shard"


class Parts:
    """Several modules, or several optimizers, that are saved as one: the pipeline stages that one rank holds.

    A plain list would be saved as a list, with each stage under its index. `Parts` joins the stages under one name,
    so the layers may be split among ranks in another way on load. Give each layer the name that it has in the whole
    model. Two parts must not have the same name for a layer, and an optimizer in `Parts` may have no state beyond that
    of its parameters.

    Each parameter keeps its own optimizer state and settings however the layers are split on load, but parameters that
    were saved with different settings cannot share a parameter group. A tied weight loads into two stages that each
    hold one of its names. Those save it as two. A tied model takes the two back if they are equal, and otherwise needs
    `exclude` for one.

    No stage knows the whole model's order of parameters. So `merge(format="torch")`, and `load` without `state`, infer
    it from the ranks and from the numbers in names, warn, and list it in each group's `param_names`. Loading in place
    goes by name, and needs no order.

    Args:
        parts: The modules, or the optimizers. A mix of the two is refused when the state is saved or loaded.

    Attributes:
        parts: The same, as a tuple.

    Raises:
        UsageError: `parts` is a single module, or is not iterable.

    Example:
        import torch
        import streamckpt

        # Each layer has the name that it has in the whole model.
        stages = [torch.nn.ModuleDict({name: torch.nn.Linear(4, 4)}) for name in ("layer0", "layer2")]
        optimizers = [torch.optim.AdamW(stage.parameters()) for stage in stages]
        streamckpt.save("runs/parts", {"model": streamckpt.Parts(stages), "optim": streamckpt.Parts(optimizers)})
    """

    def __init__(self, parts: Iterable[Any]) -> None:
        if isinstance(parts, torch.nn.Module) or not isinstance(parts, Iterable):
            raise UsageError("Parts takes a list of modules, or a list of optimizers.")
        self.parts = tuple(parts)

    def __repr__(self) -> str:
        return f"Parts({list(self.parts)})"


class SplitContainer(NamedTuple):
    """A container that has been split into its items, each of which is stored by itself.

    Attributes:
        type: The stored name of its type, which is a key of `CONSTRUCTORS`.
        items: Its items, by key or by index.
        detail: What else it takes to build it again: the name of a defaultdict's factory, or a deque's `maxlen`.
        class_name: The name of its class, if it is a typed value. `type` is then its kind.
        metadata: As in a `Container` entry.
    """

    type: str
    items: dict[Any, Any]
    detail: str | int | None = None
    class_name: str | None = None
    metadata: str | None = None


# By the stored name of a container's type, the function that builds its plain form from its items and its detail.
CONSTRUCTORS: dict[str, Callable[[dict[Any, Any], Any], Any]] = {
    "dict": lambda items, _: items,
    "OrderedDict": lambda items, _: OrderedDict(items),
    "Counter": lambda items, _: Counter(items),
    "defaultdict": lambda items, factory: defaultdict(FACTORIES.get(factory), items),
    "list": lambda items, _: list(items.values()),
    "tuple": lambda items, _: tuple(items.values()),
    "deque": lambda items, maxlen: deque(items.values(), maxlen),
    **special_tensors.BUILDERS,
    OBJECT: lambda items, _: without_notes(items),
    NAMED_TUPLE: lambda items, _: tuple(items.values()),
    TENSOR: lambda items, _: items,
    LOCAL_SHARD: lambda items, _: items[LOCAL_SHARD],
}


def is_stateful(value: object) -> bool:
    """Whether this is saved through `state_dict` and restored through `load_state_dict`, or is `Parts`."""
    if type(value) in ORDINARY_TYPES:
        return False
    if isinstance(value, Parts) or _has_state_methods(type(value)):
        return True
    # An instance may have methods that its class lacks, as a wrapper that forwards its attributes does.
    if not hasattr(value, "__dict__") or isinstance(value, type | torch.Tensor):
        return False
    try:
        return _has_state_methods(value)
    except KeyError:  # It is a dict whose `__getattr__` looks up its items.
        return False


def _has_state_methods(owner: object) -> bool:
    return callable(getattr(owner, "state_dict", None)) and callable(getattr(owner, "load_state_dict", None))


def holds_live(value: Any) -> bool:
    """Whether this is, or contains, something that is restored in place: a tensor, a generator or a stateful object."""
    return _holds_live(value, depth=0, plain={})


def _holds_live(value: Any, depth: int, plain: dict[int, Any]) -> bool:
    """`plain` has the containers that were searched in vain, by id, so that none is searched twice."""
    if type(value) in SCALAR_TYPES:
        return False
    if type(value) in CONTAINER_TYPES or (is_container(value) and not is_stateful(value)):
        if id(value) in plain:
            return False
        if depth > MAX_DEPTH:
            raise UnsupportedValueError(f"it is nested more than {MAX_DEPTH} deep, or contains itself")
        items = values_in(value)
        # Training waits for this, so a long list of numbers is passed over without a Python call for each.
        has_only_scalars = SCALAR_TYPES.issuperset(map(type, items))
        if not has_only_scalars and any(_holds_live(item, depth + 1, plain) for item in items):
            return True
        plain[id(value)] = value
        return False
    if isinstance(value, torch.Tensor | PlacedTensor) or is_dense(value):
        return True
    return type(value) in randomness.GENERATOR_TYPES or is_stateful(value)


def is_split(container: Any) -> bool:
    """Whether each item of a container is stored by itself.

    That is so if `holds_live` is true of it, and for a small dict or an object with fields, so that patterns like
    `exclude` can reach into it.
    """
    if isinstance(container, dict):
        return len(container) <= _MAX_SPLIT_DICT_SIZE or holds_live(container)
    return typed.kind_of(type(container)) in KINDS_WITH_FIELDS or holds_live(container)


def split_container(value: Any) -> SplitContainer | None:
    """Splits a value that is neither dense nor stateful into its items. Returns None if it is stored as one entry.

    A sparse or quantized tensor is split into the dense tensors and the numbers that it is made of.
    """
    if isinstance(value, torch.Tensor):
        return SplitContainer(*special_tensors.split_tensor(value))
    if not is_split(value):
        return None
    items = items_of(value)
    if items is None:
        return None
    cls = type(value)
    kind = None if cls in CONTAINER_TYPES else typed.kind_of(cls)
    if kind is None:
        return SplitContainer(cls.__name__, items, _detail(value), metadata=module_metadata.encode_all(value))
    return SplitContainer(kind, items, _detail(value), typed.name_of(cls))


def typed_parts(class_name: str, kind: str, items: dict[Any, Any], detail: str | int | None) -> Typed:
    """The parts of the typed value that `split_container` has split into these items."""
    if kind in KINDS_WITH_FIELDS or kind == TENSOR:
        return Typed(class_name, kind, None, items)
    contents = {key: item for key, item in items.items() if key != ATTRIBUTES_KEY}
    return Typed(class_name, kind, assemble(kind, contents, detail), dict(items.get(ATTRIBUTES_KEY, {})))


def assemble(
    container_type: str, items: dict[Any, Any], detail: str | int | None, class_name: str | None = None
) -> Any:
    """The plain form of the container that `split_container` has split into these items."""
    if class_name is not None and container_type != TENSOR:
        return typed_parts(class_name, container_type, items, detail).plain()
    if container_type in SEQUENCE_NAMES:
        items = dict(sorted(items.items()))
    return CONSTRUCTORS[container_type](items, detail)


def _detail(container: Any) -> str | int | None:
    """What it takes, beside its items, to build a container again."""
    if isinstance(container, defaultdict):
        return factory_name(container)
    return container.maxlen if isinstance(container, deque) else None


def map_leaves(value: Any, convert: Callable[[Any], Any]) -> Any:
    """A copy of nested built-in containers, with `convert` applied to everything else in them."""
    items = items_of(value) if type(value) in CONTAINER_TYPES else None
    if items is None:
        return convert(value)
    converted = {key: map_leaves(item, convert) for key, item in items.items()}
    build = CONSTRUCTORS[type(value).__name__]
    copied = build(converted, _detail(value))
    torch_private.keep_versions(value, copied)
    return copied


def leaves_in(value: Any, depth: int = 0) -> Iterator[Any]:
    """All that nested built-in containers hold, apart from those. One that has nothing live is passed over."""
    if type(value) not in CONTAINER_TYPES:
        yield value
    elif depth < MAX_DEPTH and holds_live(value):
        for item in values_in(value):
            yield from leaves_in(item, depth + 1)


def generators_in(value: Any) -> list[Any]:
    """The random generators in nested containers. Stateful objects are not looked into, and no container twice."""
    return _generators_in(value, searched={})


def _generators_in(value: Any, searched: dict[int, Any]) -> list[Any]:
    if type(value) in randomness.GENERATOR_TYPES:
        return [value]
    if id(value) in searched or is_stateful(value):
        return []
    searched[id(value)] = value
    generators = []
    items = items_of(value) or {}
    for item in items.values():
        if holds_live(item):
            generators += _generators_in(item, searched)
    return generators
