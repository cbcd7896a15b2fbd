"""Instances of the user's own classes: they come back with the live side's classes, and nothing is imported or run."""

import argparse
import collections
import dataclasses
import enum
import functools
import io
import pickle
import sys
import threading
import typing

import pydantic
import pytest
import torch
from omegaconf import OmegaConf

import streamckpt
from streamckpt import Checkpointer, CheckpointWarning
from tests.support.compare import assert_same, counting, local_parts
from tests.support.formats import read_json, write_json


class Phase(enum.Enum):
    WARM = 1
    MAIN = 2


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Best(typing.NamedTuple):
    step: int
    loss: float = 9.0


@dataclasses.dataclass
class Progress:
    tokens: int = 0
    phase: Phase = Phase.WARM
    history: list[Best] = dataclasses.field(default_factory=list)

    @functools.cached_property
    def doubled(self):
        return 2 * self.tokens

    def halved(self):
        return self.tokens / 2


@dataclasses.dataclass(frozen=True, slots=True)
class Key:
    name: str


class Bag(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Lookup(dict):
    __getattr__ = dict.__getitem__


class Named(list):
    def __init__(self, name, items):
        super().__init__(items)
        self.name = name


class Options(argparse.Namespace):
    pass


class Inner(pydantic.BaseModel, frozen=True):
    rate: float = 0.0


class Settings(pydantic.BaseModel, extra="allow"):
    inner: Inner = Inner()
    phase: Phase = Phase.WARM
    _seen: int = 0


def subclass(base):
    return SUBCLASSES[base]


BASES = (
    str,
    int,
    float,
    complex,
    bytes,
    bytearray,
    tuple,
    set,
    frozenset,
    collections.OrderedDict,
    collections.Counter,
)
SUBCLASSES = {
    base: type(f"My{base.__name__}", (base,), {}) for base in (*BASES, collections.deque, collections.defaultdict)
}


def settings(number):
    made = Settings(inner=Inner(rate=number), **{f"extra{number}": number} if number else {})
    made._seen = number
    return made


@dataclasses.dataclass
class Point:
    x: int = 0


@dataclasses.dataclass
class Schema:
    best: Point | None
    points: list[Point]


def with_cache(number):
    progress = Progress()
    if number:
        progress.doubled = number
    return progress


def buffer(number):
    made = io.BytesIO(b"abc" * number)
    made.seek(number)
    return made


# Each makes the saved value from 2, and the live one from 0.
MAKERS = {
    "dataclass": lambda n: Progress(n, Phase.MAIN if n else Phase.WARM, [Best(n)] * n),
    "frozen": lambda n: Key(str(n)),
    "named tuple": lambda n: Best(n, n / 4),
    "named tuple of tensors": lambda n: Best(counting(2, start=n), n),
    "enum": lambda n: Phase(n or 1),
    "flag": lambda n: Access(n + 1),
    "as keys": lambda n: {Phase.MAIN: n, Key(str(n)): n, Best(n): n},
    "in sets": lambda n: [{Phase(n or 1)}, frozenset([Key(str(n))])],
    "version": lambda n: type(torch.__version__)(f"{n}.0"),
    "own dict": lambda n: Bag(rate=n, tensor=counting(2, start=n)),
    "lookup": lambda n: Lookup(rate=n),
    "list with attribute": lambda n: Named(str(n), [n] * n),
    "list of tensors": lambda n: Named(str(n), [counting(2, start=n)]),
    "namespace": lambda n: Options(**{f"rate{i}": n for i in range(n + 1)}),
    "user dict": lambda n: collections.UserDict(rate=n),
    "buffer": buffer,
    "pydantic": settings,
    "pydantic root": lambda n: pydantic.RootModel[list[int]]([n]),
    "omegaconf": lambda n: OmegaConf.create({"rate": n, "deep": {"sizes": [n] * n}, "copy": "${rate}"}),
    "omegaconf part": lambda n: OmegaConf.create({"rate": 0.5, "part": {"rate": "${rate}", "count": n}}).part,
    "omegaconf schema": lambda n: OmegaConf.structured(Schema(Point(n) if n else None, [Point(n)] * n)),
    "cached": with_cache,
    "omegaconf list": lambda n: OmegaConf.create([n, {"rate": n}]),
    "deque": lambda n: subclass(collections.deque)([n], maxlen=n + 1),
    "defaultdict": lambda n: subclass(collections.defaultdict)(list, rate=[n]),
    **{base.__name__: lambda n, base=base: subclass(base)(n) for base in BASES[:6]},
    **{base.__name__: lambda n, base=base: subclass(base)([n]) for base in BASES[6:9]},
    **{base.__name__: lambda n, base=base: subclass(base)(rate=n) for base in BASES[9:]},
}
MUTABLE = {"dataclass", "own dict", "lookup", "list with attribute", "list of tensors", "namespace", "user dict"}
MUTABLE |= {"buffer", "pydantic", "pydantic root", "omegaconf", "omegaconf list", "deque", "defaultdict", "bytearray"}
MUTABLE |= {"set", "OrderedDict", "Counter", "as keys", "in sets", "omegaconf part", "omegaconf schema", "cached"}


class Holder:
    def __init__(self, held):
        self.held = held

    def state_dict(self):
        return {"held": self.held}

    def load_state_dict(self, state):
        self.held = state["held"]


def described(value):
    """With what `==` does not compare."""
    if isinstance(value, Key):
        return value
    if isinstance(value, Named):
        return [local_parts(value), value.name]
    return local_parts(value)


@pytest.mark.parametrize("name", MAKERS)
def test_a_typed_value_comes_back_wherever_it_sits(run, tmp_path, monkeypatch, name):
    make = MAKERS[name]
    streamckpt.save(run, {"top": make(2), "list": [make(2)], "object": Holder(make(2))})
    state = {"top": make(0), "list": [make(0)], "object": Holder(make(0))}
    before = [state["top"], state["list"][0]]
    with monkeypatch.context() as patch:
        for function in ("load", "loads", "Unpickler", "_Unpickler"):
            patch.setattr(pickle, function, None)
        streamckpt.load(run, state)
    after = [state["top"], state["list"][0]]
    for found in (*after, state["object"].held):
        assert_same(described(found), described(make(2)))
    assert [old is new for old, new in zip(before, after, strict=True)] == [name in MUTABLE] * 2

    streamckpt.merge(run, tmp_path / "out.pt", format="torch")
    assert torch.load(tmp_path / "out.pt", weights_only=True).keys() == state.keys()


def test_without_a_class_a_value_comes_back_in_its_plain_form(run):
    saved = {"progress": Progress(7, Phase.MAIN, [Best(3, 0.5)]), "keys": {Key("a"): Access(3)}, "cfg": settings(0)}
    streamckpt.save(run, saved)
    plain = {
        "progress": {"tokens": 7, "phase": 2, "history": [(3, 0.5)]},
        "keys": {("a",): 3},
        "cfg": {"inner": {"rate": 0.0}, "phase": 1, "_seen": 0},
    }
    assert_same(streamckpt.load(run).state, plain)
    with pytest.warns(
        CheckpointWarning, match=r"add_safe_globals .* progress \(tests.state.test_typed_values.Progress\)"
    ):
        assert_same(streamckpt.load(run, {"progress": None}).state["progress"], plain["progress"])
    with torch.serialization.safe_globals([Progress, Phase, Best]):
        assert streamckpt.load(run, {"progress": None}).state["progress"] == saved["progress"]
        assert streamckpt.load(run).state["progress"] == saved["progress"]


def test_a_dataclass_may_hold_the_model_and_the_optimizer(run):
    @dataclasses.dataclass
    class Training:
        model: torch.nn.Module
        optim: torch.optim.Optimizer
        steps: int = 0

    def trained(seed, total):
        torch.manual_seed(seed)
        model = torch.nn.Linear(2, 2)
        training = Training(model, torch.optim.Adam(model.parameters()))
        with Checkpointer(run / str(seed if total == 4 and not seed else 1), {"training": training}) as ckpt:
            for _ in ckpt.steps(total):
                model(torch.rand(2)).sum().backward()
                training.optim.step()
                training.optim.zero_grad()
                training.steps += 1
        return [model.state_dict(), training.optim.state_dict(), training.steps]

    trained(0, 2)
    assert_same(trained(1, 4), trained(0, 4))


def test_a_class_may_be_moved_or_renamed_or_take_the_place_of_a_dict(run):
    Old = dataclasses.make_dataclass("Old", ["tokens", "phase", "history"])
    Old.__module__ = "types"
    moved = collections.namedtuple("Best", "step", module="elsewhere")
    old_phase = enum.Enum("Stage", ["MAIN", "WARM"])
    streamckpt.save(run, {"renamed": Old(7, old_phase.MAIN, [moved(3)]), "dict": dataclasses.asdict(Progress(5))})
    state = {"renamed": Progress(), "dict": Progress()}
    assert state["renamed"].doubled == 0
    with pytest.warns(CheckpointWarning, match=r"class of the live value: renamed \(types.Old\), renamed.phase"):
        streamckpt.load(run, state)
    with torch.serialization.safe_globals([(Progress, "types.Old"), (Phase, f"{__name__}.Stage")]):
        streamckpt.load(run, state)
    assert state == {"renamed": Progress(7, Phase.MAIN, [Best(3, 9.0)]), "dict": Progress(5)}
    assert state["renamed"].doubled == 14


@pytest.mark.parametrize(
    ("fields", "message", "remedy"),
    [
        ({"tokens": 7, "phase": Phase.MAIN}, "Not in the checkpoint: progress.history", "progress.history"),
        (
            vars(Progress(7)) | {"gone": 1},
            "progress was saved with gone, which Progress does not have",
            "progress.gone",
        ),
        (vars(Progress(7)) | {"phase": enum.Enum("Phase", "LATE").LATE}, "LATE, which is no member", "progress.phase"),
    ],
)
def test_other_fields_are_refused_by_name_until_they_are_excluded(run, fields, message, remedy):
    streamckpt.save(run, {"progress": dataclasses.make_dataclass("Progress", fields)(**fields)})
    progress = Progress()
    with pytest.raises(streamckpt.StateMismatchError, match=f"(?s)Nothing was changed.*{message}"):
        streamckpt.load(run, {"progress": progress})
    assert progress == Progress()
    streamckpt.load(run, {"progress": progress}, exclude=remedy)
    assert progress.tokens == 7


class Meter:
    def __init__(self, total):
        self.total = total


class Guarded:
    def __init__(self, total):
        self.total = total
        self.file = sys.stderr

    def __getstate__(self):
        return [self.total]

    def __setstate__(self, state):
        self.__init__(*state)


@pytest.mark.parametrize("cls", [Meter, Guarded])
def test_any_other_object_is_refused_until_its_class_is_declared_safe(run, cls):
    with pytest.raises(streamckpt.UnsupportedValueError, match="(?s)^meter: .*add_safe_globals"):
        streamckpt.save(run, {"meter": cls(3)})
    with torch.serialization.safe_globals([cls]):
        streamckpt.save(run, {"meter": cls(3)})
        assert vars(streamckpt.load(run, {"meter": None}).state["meter"]) == vars(cls(3))


def test_an_object_written_in_c_is_refused_even_if_it_is_declared_safe(run):
    lock = threading.Lock()
    with torch.serialization.safe_globals([type(lock)]), pytest.raises(streamckpt.UnsupportedValueError) as raised:
        streamckpt.save(run, {"lock": lock})
    assert "add_safe_globals" not in str(raised.value)


def test_a_function_among_the_fields_is_refused_until_it_is_excluded(run):
    Config = dataclasses.make_dataclass("Config", ["rate", "activation"])
    with pytest.raises(streamckpt.UnsupportedValueError, match="(?s)^config.activation: .*exclude="):
        streamckpt.save(run, {"config": Config(0.5, torch.tanh)})
    for config in (Config(0.5, torch.tanh), Config(0.0, torch.relu)):
        with Checkpointer(run, {"config": config}, exclude="config.activation") as ckpt:
            list(ckpt.steps(1))
    assert config == Config(0.5, torch.relu)


def test_no_validator_runs(run):
    class Job(pydantic.BaseModel, validate_assignment=True):
        target: pydantic.ImportString

    streamckpt.save(run, {"job": Job.model_construct(target="this"), "jobs": [Job.model_construct(target="this")]})
    state = {"job": Job.model_construct(target=""), "jobs": []}
    streamckpt.load(run, state)
    assert [state["job"].target, state["jobs"][0].target] == ["this"] * 2
    assert "this" not in sys.modules


def test_an_interpolation_is_refused_until_the_live_config_has_it_there(run):
    streamckpt.save(run, {"config": OmegaConf.create({"name": "${oc.env:HOME}", "rate": 0.5})})
    config = OmegaConf.create({"name": "run", "home": "${oc.env:HOME}", "rate": 0.0})
    OmegaConf.set_struct(config, True)
    with pytest.raises(streamckpt.StateMismatchError, match="config was saved with the interpolation .* under name"):
        streamckpt.load(run, {"config": config})
    assert config.rate == 0

    config.name = "${oc.env:HOME}"
    OmegaConf.set_readonly(config, True)
    streamckpt.load(run, {"config": config})
    assert OmegaConf.to_container(config) == {"name": "${oc.env:HOME}", "rate": 0.5}
    assert OmegaConf.is_readonly(config) and OmegaConf.is_struct(config)


def rewrite_value(run, typed_parts):
    """Replaces the one value that the state has, with valid checksums."""
    path = run / "step-00000000" / "meta.json"
    meta = read_json(path)
    meta["body"]["values"]["0"] = [{"typed": typed_parts}]
    write_json(path, meta["head"], meta["body"])


@pytest.mark.parametrize("field", ["__class__", "__dict__", "__reduce__", "halved", "other", "\x1b[2J"])
@pytest.mark.parametrize("is_listed", [False, True])
def test_a_stored_field_sets_nothing_that_the_class_does_not_have(run, field, is_listed):
    if is_listed and field in ("other", "\x1b[2J"):
        field = "__init__"  # A listed class may have attributes that it does not declare.
    streamckpt.save(run, {"all": [Progress()]})
    rewrite_value(run, [f"{__name__}.Progress", "object", None, {"dict": ["tokens", 1, field, 2]}])
    with (
        torch.serialization.safe_globals([Progress] * is_listed),
        pytest.raises(streamckpt.StateMismatchError, match="all was saved with") as raised,
    ):
        streamckpt.load(run, {"all": [Progress()]})
    assert "\x1b" not in str(raised.value)


@pytest.mark.parametrize("name", ["this.Zen", "os.system", "subprocess.Popen", "builtins.eval", ""])
def test_a_stored_name_imports_and_calls_nothing(run, name):
    streamckpt.save(run, {"all": [Progress()]})
    rewrite_value(run, [name, "getstate", "exit 1", {"dict": []}])
    with pytest.warns(CheckpointWarning, match="came back as plain values"):
        assert streamckpt.load(run, {"all": [Progress()]}).state == {"all": ["exit 1"]}
    assert "this" not in sys.modules
