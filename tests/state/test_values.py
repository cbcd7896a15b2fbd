"""Plain values: those that come back with their types, and those that are refused."""

import argparse
import array
import collections
import datetime as dt
import math
import pathlib
import pickle
import random
import types
import uuid
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import streamckpt
from streamckpt.state.values.value_types import VALUE_CODEC
from tests.support.compare import assert_same, counting

PLAIN = {
    "scalars": [
        None,
        True,
        1,
        1.0,
        -0.0,
        math.inf,
        -math.inf,
        math.nan,
        2**53 + 1,
        -(10**5000),
        1 + 2j,
        "é\0",
        "\udc80",
    ],
    "bytes": [b"", b"\xff\x00", bytearray(b"a")],
    "keys": {1: "int", "1": "str", (1, "a"): 2, None: 3, 2.5: 4, b"k": 5, "#0": 6, "a.b": 7, "": 8, False: 9},
    "a": {"b": "not the same as a.b"},
    "a.b": "nor this",
    "sets": [{1, "a", (2, 3)}, frozenset({frozenset({1})}), set()],
    "ordered": collections.OrderedDict(b=1, a=2),
    "default": collections.defaultdict(list, a=[1]),
    "counter": collections.Counter({30: 1, 80: 2}),
    "deque": collections.deque([1, (2,)], maxlen=5),
    "others": [range(1, 9, 2), slice(None, 3), array.array("d", [1.5]), collections.ChainMap({1: 2}, {}), (), {}, []],
    "namespaces": [types.SimpleNamespace(a=1), argparse.Namespace(lr=0.1, out=pathlib.Path("x"))],
    "numbers": [Decimal("1.10"), Fraction(1, 3), uuid.UUID(int=5)],
    "times": [dt.datetime(2020, 1, 2, 3, tzinfo=dt.UTC), dt.date(2020, 1, 2), dt.time(1, 2), dt.timedelta(1, 2, 3)],
    "paths": [pathlib.Path("~/a b"), pathlib.PurePosixPath("/a"), pathlib.PureWindowsPath("C:/a")],
    "numpy": [
        np.float32(1.5),
        np.int64(-1),
        np.bool_(True),
        np.str_("a"),
        np.str_(""),
        np.zeros(2, "V0"),
        np.dtype("<f2"),
        np.datetime64("2020"),
    ],
    "arrays": [
        np.arange(6).reshape(2, 3).T,
        np.arange(5.0)[::-1],
        np.array(2.5),
        np.zeros((0, 3), np.uint16),
        np.array(["a", "bc"]),
        np.arange(3, dtype=">i4"),
        np.ones(2, [("x", "f4"), ("y", "i2", (2,))]),
        np.broadcast_to(np.float32(1), (2, 2)),
    ],
    "torch": [torch.bfloat16, torch.device("cuda", 1), torch.Size([2, 3])],
    "mixed": (1, [counting(2), {3: collections.deque([counting(1)], 2)}], collections.defaultdict(int, a=counting(1))),
    "large": {f"word{index}": index for index in range(2000)},
}


def test_values_keep_their_types_and_nothing_is_unpickled(run, monkeypatch):
    generators = {"python": random.Random(1), "numpy": np.random.default_rng(2), "legacy": np.random.RandomState(3)}
    generators["torch"] = torch.Generator().manual_seed(4)
    streamckpt.save(run, {"plain": PLAIN, "generators": generators})
    for name in ("load", "loads", "Unpickler", "_Unpickler"):
        monkeypatch.setattr(pickle, name, None)
    streamckpt.verify(streamckpt.checkpoints(run)[0].url)
    assert_same(streamckpt.load(run).state["plain"], PLAIN)

    fresh = {"python": random.Random(), "numpy": np.random.default_rng(), "legacy": np.random.RandomState()}
    fresh["torch"] = torch.Generator()
    state = {"plain": None, "generators": dict(fresh)}
    with streamckpt.Checkpointer(run, state) as ckpt:
        ckpt.resume()
    assert_same(state["plain"], PLAIN)
    for name in ("python", "numpy", "legacy"):
        assert fresh[name].random() == generators[name].random()
    assert_same(torch.rand(3, generator=fresh["torch"]), torch.rand(3, generator=generators["torch"]))


keys = st.none() | st.booleans() | st.integers() | st.text() | st.binary()
trees = st.recursive(
    keys | st.floats(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(keys, inner),
    max_leaves=12,
)


@given(trees)
def test_any_tree_comes_back(tree):
    assert_same(VALUE_CODEC.loads(VALUE_CODEC.dumps(tree)), tree)


@pytest.mark.parametrize(
    "text",
    [
        '{"os.system":"x"}',
        '{"int":5}',
        "{}",
        '{"numpy.dtype":"O"}',
        '{"bytes":"!"}',
        "[" * 5000,
        '{"torch.dtype":[1]}',
        '{"torch.Generator":["cpu",1125899906842624]}',
    ],
    ids=lambda text: text[:20],
)
def test_a_malformed_value_is_damage(text):
    with pytest.raises(streamckpt.CorruptCheckpointError):
        VALUE_CODEC.loads(text)


@pytest.mark.parametrize(
    "text",
    [
        *(f'{{"{tag}":%s}}' for tag in ("dict", "tuple", "set", "deque", "ChainMap", "torch.Size")),
        '{"array":["q",%s]}',
        '{"numpy.array":[{"numpy.dtype":"<f8"},%s,{"bytes":""}]}',
        '{"torch.Tensor":["float32",%s,{"bytes":""}]}',
    ],
)
def test_a_stored_range_is_never_unrolled(text):
    with pytest.raises(streamckpt.CorruptCheckpointError):
        VALUE_CODEC.loads(text % f'{{"range":[0,{1 << 50},1]}}')


class Hidden(torch.Tensor):
    @staticmethod
    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)

    def __init__(self, inner):
        self.inner = inner

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return Hidden(func(args[0].inner, *args[1:], **(kwargs or {})))


def cycle():
    looped = []
    looped.append(looped)
    return looped


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (object, "builtins.object cannot be stored"),
        (lambda: [1, len], "cannot be stored"),
        (type("Made", (), {"__module__": None}), "Made cannot be stored"),
        (type("Proxy", (), {"__class__": property(lambda self: 3)}), "Proxy cannot be stored"),
        (lambda: collections.defaultdict(lambda: 1), "factory"),
        (lambda: np.array([{}]), "dtype object"),
        (lambda: Hidden(torch.ones(2)), "Hidden cannot be stored"),
        (lambda: torch.ones(2, device="meta"), "meta device"),
        (torch.nn.UninitializedParameter, "lazy"),
        (lambda: torch.utils.data.DataLoader([1]), "batches()"),
        (lambda: bytes(60 << 20), "Keep bulk data in tensors"),
        (lambda: type("OSS", (torch.nn.Module,), {"__module__": "fairscale.optim"})(), "sharded by OSS"),
        (lambda: {float("nan"): 1, float("nan"): 2}, "two of its keys"),
        (lambda: torch.nn.Parameter(torch.eye(2).to_sparse()), "in a module"),
        (cycle, "contains itself"),
    ],
)
@pytest.mark.filterwarnings("ignore:Sparse")
def test_what_cannot_be_stored_is_refused_by_name(run, make, reason):
    with streamckpt.Checkpointer(run, {"good": 1, "extra": {"bad": make()}}) as ckpt:
        with pytest.raises(streamckpt.UnsupportedValueError, match=r"^extra") as raised:
            ckpt.save(1)
        assert reason in str(raised.value)
        assert "extra.bad" in str(raised.value) or make is cycle
    assert list(run.iterdir()) == []


def test_an_excluded_value_need_not_be_storable(run):
    state = {"extra": {"bad": object(), "good": 1}}
    streamckpt.save(run, state, exclude="extra.bad")
    assert streamckpt.load(run).state == {"extra": {"good": 1}}


def test_names_stay_text_in_errors(run):
    with pytest.raises(streamckpt.UnsupportedValueError) as raised:
        streamckpt.save(run, {"\x1b[2Jname": object()})
    assert str(raised.value).startswith(r"\x1b[2Jname")


@pytest.mark.parametrize("leaf", [1, torch.ones(1)], ids=["number", "tensor"])
@pytest.mark.parametrize(
    "double",
    [lambda x: [x, x], lambda x: (x, [x]), lambda x: {"a": x, "b": x}, lambda x: types.SimpleNamespace(a=x, b=x)],
    ids=["list", "tuple", "dict", "namespace"],
)
def test_a_value_that_doubles_at_each_level_is_refused_at_once(run, leaf, double):
    value = leaf
    for _ in range(28):
        value = double(value)
    with streamckpt.Checkpointer(run, {"extra": value}) as ckpt:
        loop = ckpt.batches([0], 1)
        with pytest.raises(streamckpt.UnsupportedValueError, match="^extra.* exceed "):
            list(loop)


def test_a_value_that_repeats_within_the_limit_is_stored(run):
    row = [1, (2, 3)]
    state = {"plain": [row, [row, row]], "live": [{"a": counting(2), "row": row}] * 3}
    streamckpt.save(run, state)
    assert_same(streamckpt.load(run).state, state)
