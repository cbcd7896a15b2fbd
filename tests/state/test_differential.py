"""Whatever `torch.save` and `load_state_dict` bring back on the same ranks, a resume brings back too.

Each case trains for three steps and is saved both ways. Two new copies, from another seed, are restored one way each,
and train for three more. Their state dicts must then have the same types and the same bits.
"""

import collections
import dataclasses
import enum
import inspect
import io
import traceback
import typing
import warnings

import pydantic
import pytest
import torch
import torch.distributed as dist
from omegaconf import OmegaConf
from torch import nn, optim
from torch.ao import quantization
from torch.ao.quantization import observer
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.utils import parametrizations, parametrize, prune
from torch.optim import lr_scheduler, swa_utils

import streamckpt
from tests.support.compare import assert_same, local_parts
from tests.support.ranks import passes_on_ranks

WIDTH = 4


class Case(typing.NamedTuple):
    """`layer` goes between two Linear layers. `more` makes further objects, and `after` runs after each step."""

    layer: typing.Callable = nn.Identity
    optimizer: typing.Callable = lambda parameters: optim.SGD(parameters, lr=0.05, momentum=0.9)
    more: typing.Callable = lambda state: {}
    after: typing.Callable = lambda state: None
    width: int = WIDTH
    only: tuple = ("alone", "ddp", "fsdp2")  # Where torch itself can train it and bring it back.


CASES = {}
ALONE = ("alone",)
UNSHARDED = ("alone", "ddp")


def classes_in(module, base):
    found = {name: cls for name, cls in vars(module).items() if inspect.isclass(cls) and issubclass(cls, base)}
    return {name: cls for name, cls in found.items() if cls is not base and not name.startswith("_")}


# Every optimizer.


class Lookup(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        indices = torch.randint(5, (len(x), 1))
        return x + self.layer(indices).reshape(x.shape)


OPTIMIZERS = classes_in(optim, optim.Optimizer)
for name, cls in OPTIMIZERS.items():
    CASES[f"optim.{name}"] = Case(optimizer=lambda parameters, cls=cls: cls(parameters, lr=0.01))
CASES["optim.LBFGS"] = Case(optimizer=lambda parameters: optim.LBFGS(parameters, 0.1, max_iter=3), only=ALONE)
for name in ("optim.Adafactor", "optim.Rprop"):
    CASES[name] = CASES[name]._replace(only=UNSHARDED)
CASES["optim.Muon"] = Case(optimizer=lambda parameters: optim.Muon([p for p in parameters if p.ndim == 2]))
CASES["optim.SparseAdam"] = Case(
    layer=lambda: Lookup(nn.Embedding(5, WIDTH, sparse=True)),
    optimizer=lambda parameters: optim.SparseAdam([p for p in parameters if len(p) == 5]),
    only=UNSHARDED,
)
CASES["optim.Adam, fused, with amsgrad and a tensor for a rate"] = Case(
    optimizer=lambda parameters: optim.Adam(parameters, lr=torch.tensor(0.01), amsgrad=True, fused=True), only=UNSHARDED
)


# Every scheduler.


class Decay:
    def __init__(self):
        self.calls = 0

    def __call__(self, step):
        self.calls += 1
        return 0.9**self.calls


def two_schedulers(optimizer):
    return [lr_scheduler.ConstantLR(optimizer), lr_scheduler.ExponentialLR(optimizer, 0.9)]


SCHEDULER_ARGUMENTS = {
    "LambdaLR": lambda: [Decay()],
    "MultiplicativeLR": lambda: [lambda step: 0.9],
    "StepLR": lambda: [2],
    "MultiStepLR": lambda: [[2, 4, 4]],
    "ExponentialLR": lambda: [0.9],
    "CosineAnnealingLR": lambda: [5],
    "CosineAnnealingWarmRestarts": lambda: [2, 2],
    "CyclicLR": lambda: [0.01, 0.1, 2],
    "OneCycleLR": lambda: [0.1, 10],
    "ReduceLROnPlateau": lambda: ["min", 0.5, 1],
    "SWALR": lambda: [0.01, 4],
}


def make_scheduler(cls, optimizer):
    if cls is lr_scheduler.SequentialLR:
        return cls(optimizer, two_schedulers(optimizer), [4])
    if cls is lr_scheduler.ChainedScheduler:
        return cls(two_schedulers(optimizer))
    return cls(optimizer, *SCHEDULER_ARGUMENTS.get(cls.__name__, list)())


def step_scheduler(state):
    is_plateau = isinstance(state["sched"], lr_scheduler.ReduceLROnPlateau)
    state["sched"].step(*[1.0] * is_plateau)


SCHEDULERS = classes_in(lr_scheduler, lr_scheduler.LRScheduler) | {"SWALR": swa_utils.SWALR}
for name, cls in SCHEDULERS.items():
    CASES[f"scheduler.{name}"] = Case(
        more=lambda state, cls=cls: {"sched": make_scheduler(cls, state["optim"])}, after=step_scheduler
    )


# Every layer that has state.


class Around(nn.Module):
    """Feeds a layer random inputs of the shape that it wants, and adds what comes out."""

    def __init__(self, layer, shape, inputs=1):
        super().__init__()
        self.layer = layer
        self.shape = shape
        self.inputs = inputs

    def forward(self, x):
        if isinstance(self.layer, nn.AdaptiveLogSoftmaxWithLoss):
            return x + self.layer.log_prob(x).mean()
        out = self.layer(*[torch.randn(self.shape) * x.mean() for _ in range(self.inputs)])
        while isinstance(out, tuple):
            out = out[0]
        return x + (out * torch.randn(out.shape)).mean()


class Weighted(nn.Module):
    """A loss that has a buffer of weights."""

    def __init__(self, loss):
        super().__init__()
        self.loss = loss

    def forward(self, x):
        return x * sum(buffer.sum() for buffer in self.loss.buffers())


class Holding(nn.Module):
    def __init__(self, held):
        super().__init__()
        self.held = held

    def forward(self, x):
        return x + sum(parameter.sum() for parameter in self.held.parameters())


def counted(layer):
    """torch's lazy instance norms cannot run after their own load, which leaves their count of features at 0."""
    if "InstanceNorm" in type(layer).__name__:
        layer.num_features = 2
    return layer


def encoder_layer():
    return nn.TransformerEncoderLayer(4, 2, 8)


def decoder_layer():
    return nn.TransformerDecoderLayer(4, 2, 8)


LAYERS = {
    "Linear": lambda: nn.Linear(WIDTH, WIDTH),
    "LazyLinear": lambda: nn.LazyLinear(WIDTH),
    "Bilinear": lambda: Around(nn.Bilinear(3, 3, 2), (2, 3), 2),
    "Embedding": lambda: Lookup(nn.Embedding(5, WIDTH, padding_idx=0)),
    "EmbeddingBag": lambda: Lookup(nn.EmbeddingBag(5, WIDTH)),
    "GroupNorm": lambda: nn.GroupNorm(2, WIDTH),
    "LayerNorm": lambda: nn.LayerNorm(WIDTH),
    "RMSNorm": lambda: nn.RMSNorm(WIDTH),
    "PReLU": nn.PReLU,
    "SyncBatchNorm": lambda: nn.SyncBatchNorm(WIDTH).eval(),  # It trains only on a GPU.
    "MultiheadAttention": lambda: Around(nn.MultiheadAttention(4, 2, add_bias_kv=True), (3, 2, 4), 3),
    "TransformerEncoderLayer": lambda: Around(encoder_layer(), (3, 2, 4)),
    "TransformerDecoderLayer": lambda: Around(decoder_layer(), (3, 2, 4), 2),
    "TransformerEncoder": lambda: Around(nn.TransformerEncoder(encoder_layer(), 2), (3, 2, 4)),
    "TransformerDecoder": lambda: Around(nn.TransformerDecoder(decoder_layer(), 2), (3, 2, 4), 2),
    "Transformer": lambda: Around(nn.Transformer(4, 2, 1, 1, 8), (3, 2, 4), 2),
    "AdaptiveLogSoftmaxWithLoss": lambda: Around(nn.AdaptiveLogSoftmaxWithLoss(WIDTH, 6, [3]), ()),
    "ParameterList": lambda: Holding(nn.ParameterList([torch.randn(2), torch.randn(3)])),
    "ParameterDict": lambda: Holding(nn.ParameterDict({"a": torch.randn(2)})),
    "ModuleList": lambda: Holding(nn.ModuleList([nn.Linear(2, 2)])),
    "ModuleDict": lambda: Holding(nn.ModuleDict({"a": nn.Linear(2, 2)})),
    "CrossEntropyLoss": lambda: Weighted(nn.CrossEntropyLoss(torch.rand(3))),
    "BCEWithLogitsLoss": lambda: Weighted(nn.BCEWithLogitsLoss(torch.rand(3), pos_weight=torch.rand(3))),
}
for name in ("RNN", "LSTM", "GRU"):
    LAYERS[name] = lambda name=name: Around(getattr(nn, name)(3, 2, 2, bidirectional=True), (2, 2, 3))
    LAYERS[f"{name}Cell"] = lambda name=name: Around(getattr(nn, f"{name}Cell")(3, 2), (2, 3))
for dims in (1, 2, 3):
    shape = (2, 2, *[3] * dims)
    norm = {"affine": True, "track_running_stats": True}
    for family, arguments, options in [
        ("Conv", (2, 2, 2), {}),
        ("ConvTranspose", (2, 2, 2), {}),
        ("BatchNorm", (2,), norm),
        ("InstanceNorm", (2,), norm),
    ]:
        for prefix, given in (("", arguments), ("Lazy", arguments[1:])):
            cls = getattr(nn, f"{prefix}{family}{dims}d")
            LAYERS[cls.__name__] = lambda cls=cls, a=given, o=options, s=shape: Around(counted(cls(*a, **o)), s)
for name, make in LAYERS.items():
    CASES[f"nn.{name}"] = Case(layer=make, only=ALONE if name.startswith("Lazy") else Case().only)
CASES["nn.SyncBatchNorm"] = CASES["nn.SyncBatchNorm"]._replace(only=("alone", "fsdp2"))


# The utilities that give a layer other state.


class Symmetric(nn.Module):
    def forward(self, weight):
        return weight.triu() + weight.triu(1).T


def pruned_twice(layer):
    return prune.random_structured(prune.l1_unstructured(layer, "weight", 0.2), "weight", 1, dim=0)


UTILITIES = {
    "weight_norm": nn.utils.weight_norm,
    "spectral_norm": nn.utils.spectral_norm,
    "parametrizations.weight_norm": parametrizations.weight_norm,
    "parametrizations.spectral_norm": parametrizations.spectral_norm,
    "parametrizations.orthogonal": parametrizations.orthogonal,
    "parametrize": lambda layer: parametrize.register_parametrization(layer, "weight", Symmetric()),
    "prune": lambda layer: prune.random_unstructured(layer, "weight", 0.5),
    "prune twice": pruned_twice,
}
for name, apply in UTILITIES.items():
    CASES[f"utils.{name}"] = Case(layer=lambda apply=apply: apply(nn.Linear(WIDTH, WIDTH)))

AVERAGES = {
    "swa": {},
    "ema": {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.5), "use_buffers": True},
}
for name, options in AVERAGES.items():
    CASES[f"swa_utils.{name}"] = Case(
        layer=lambda: nn.BatchNorm1d(WIDTH),
        more=lambda state, options=options: {"average": swa_utils.AveragedModel(unwrapped(state["model"]), **options)},
        after=lambda state: state["average"].update_parameters(unwrapped(state["model"])),
        only=UNSHARDED,
    )
CASES["amp.GradScaler"] = Case(
    more=lambda state: {"scaler": torch.amp.GradScaler("cpu", growth_interval=2)},
    after=lambda state: step_scaler(state["scaler"]),
)


def step_scaler(scaler):
    weight = nn.Parameter(torch.ones(1))
    scaler.scale(weight.sum()).backward()
    scaler.step(optim.SGD([weight]))
    scaler.update()


# Every observer, and fake quantization.


class Observed(nn.Module):
    def __init__(self, watcher):
        super().__init__()
        self.watcher = watcher

    def forward(self, x):
        self.watcher(x.detach())
        return x


ABSTRACT_OBSERVERS = {"UniformQuantizationObserverBase"}
OBSERVERS = {
    name: cls for name, cls in classes_in(observer, observer.ObserverBase).items() if name not in ABSTRACT_OBSERVERS
}
for name, cls in OBSERVERS.items():
    arguments = (0.1, 3) if name == "FixedQParamsObserver" else ()
    CASES[f"observer.{name}"] = Case(layer=lambda cls=cls, arguments=arguments: Observed(cls(*arguments)))
for name in ("default_fake_quant", "default_per_channel_weight_fake_quant", "default_fused_per_channel_wt_fake_quant"):
    CASES[f"quantization.{name}"] = Case(layer=getattr(quantization, name))


CASES["quantization.quantize_dynamic"] = Case(
    layer=lambda: Observed(quantization.quantize_dynamic(nn.Sequential(nn.Linear(WIDTH, WIDTH))))
)


# Typed values, wherever they sit.


class Phase(enum.Enum):
    WARM = 1
    MAIN = 2


Best = collections.namedtuple("Best", "step loss")


@dataclasses.dataclass
class Progress:
    steps: int = 0
    phase: Phase = Phase.WARM
    best: Best | None = None
    total: torch.Tensor = dataclasses.field(default_factory=lambda: torch.zeros(2))


class Settings(pydantic.BaseModel):
    steps: int = 0
    rates: list[float] = []


class Tags(list):
    pass


def new_records():
    return {
        "progress": Progress(),
        "settings": Settings(),
        "config": OmegaConf.create({"steps": 0, "copy": "${steps}"}),
        "tags": Tags(),
        "log": io.BytesIO(),
        "version": torch.__version__,
    }


def advance(records):
    progress = records["progress"]
    progress.steps += 1
    progress.phase = Phase.MAIN
    progress.best = Best(progress.steps, (progress.best or Best(0, 1.0)).loss / 2)
    progress.total += progress.steps
    records["settings"].rates.append(1 / progress.steps)
    records["config"].steps += 1
    records["tags"].append(progress.phase)
    records["log"].write(b"step")


class Recording(nn.Identity):
    def __init__(self):
        super().__init__()
        self.records = new_records()

    def forward(self, x):
        advance(self.records)
        return x

    def get_extra_state(self):
        return self.records

    def set_extra_state(self, state):
        self.records = state


class RecordingScheduler(lr_scheduler.ConstantLR):
    def __init__(self, optimizer):
        super().__init__(optimizer)
        self.records = new_records()


CASES["typed.in extra state"] = Case(layer=Recording)
CASES["typed.in a scheduler"] = Case(
    more=lambda state: {"sched": RecordingScheduler(state["optim"])},
    after=lambda state: advance(state["sched"].records),
)
CASES["typed.in a parameter group"] = Case(
    optimizer=lambda parameters: optim.Adam([{"params": parameters, **new_records()}]),
    after=lambda state: advance(state["optim"].param_groups[0]),
)


# State that changes its shape, or differs by rank.


class Remembering(nn.Identity):
    """Its extra state grows at a rate of this rank's own, on rank 1 to over 1 MiB."""

    def __init__(self):
        super().__init__()
        self.seen = torch.zeros(1)
        self.batches = [torch.zeros(1)] * 9

    def forward(self, x):
        self.seen = torch.cat([self.seen, torch.rand(1 + 100_000 * rank())])
        self.batches = [*self.batches[-1:], x.detach().clone()]
        return x + self.seen.mean()

    def get_extra_state(self):
        return {"seen": self.seen, "batches": self.batches}

    def set_extra_state(self, state):
        self.seen = state["seen"]
        self.batches = state["batches"]


class Replay:
    def __init__(self):
        self.rows = torch.zeros(1, 2)
        self.table = torch.zeros(1 << 18)

    def add(self):
        self.rows = torch.cat([self.rows, torch.rand(1 + rank(), 2)])
        self.table[torch.randint(1 << 18, (2,))] += 1

    def state_dict(self):
        return {"rows": self.rows, "table": self.table}

    def load_state_dict(self, state):
        self.rows = state["rows"]
        self.table.copy_(state["table"])


CASES["changing.extra state"] = Case(layer=Remembering)
CASES["changing.an object"] = Case(more=lambda state: {"replay": Replay()}, after=lambda state: state["replay"].add())


# torchao.


def low_bit(name):
    def make(parameters):
        import torchao.optim

        return getattr(torchao.optim, name)(parameters, lr=0.01)

    return make


def float8(width):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    return convert_to_float8_training(nn.Sequential(nn.Linear(width, width, bias=False)), config=config)


def quantized(width, config_name):
    import torchao.quantization

    layer = nn.Sequential(nn.Linear(width, width)).requires_grad_(False)
    torchao.quantization.quantize_(layer, getattr(torchao.quantization, config_name)())
    return layer


for name in ("AdamW8bit", "AdamW4bit", "AdamWFp8"):
    CASES[f"torchao.{name}"] = Case(optimizer=low_bit(name), width=128)
CASES["torchao.float8"] = Case(layer=lambda: float8(16), optimizer=optim.AdamW, width=16)
CASES["torchao.float8 and AdamW8bit"] = Case(layer=lambda: float8(128), optimizer=low_bit("AdamW8bit"), width=128)
for name in ("Int8WeightOnlyConfig", "Float8WeightOnlyConfig", "IntxWeightOnlyConfig"):
    CASES[f"torchao.{name}"] = Case(layer=lambda name=name: Beside(quantized(32, name)), width=32, only=ALONE)


class Beside(nn.Module):
    """A frozen layer whose result is added, with no gradient through it."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return x + self.layer(x.detach()).detach()


# The comparison.


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def unwrapped(model):
    return getattr(model, "module", model)


def build(case, wrapper, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(case.width, case.width), case.layer(), nn.Linear(case.width, 2))
    if wrapper == "ddp":
        model = nn.parallel.DistributedDataParallel(model, broadcast_buffers=False)
    elif wrapper == "fsdp2":
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    state = {"model": model, "optim": case.optimizer([p for p in model.parameters() if p.requires_grad])}
    return state | case.more(state)


def train(case, state, steps):
    def closure():
        state["model"].zero_grad()
        loss = state["model"](torch.randn(16, case.width)).square().mean()
        loss.backward()
        return loss

    for step in steps:
        torch.manual_seed(100 * step + rank())
        state["optim"].step(closure)
        case.after(state)


def state_dicts(state):
    return {name: each.state_dict() for name, each in state.items()}


def compare(name, wrapper, folder):
    case = CASES[name]
    with warnings.catch_warnings(), torch.compiler.set_stance("force_eager"):
        warnings.simplefilter("ignore")
        warnings.simplefilter("error", streamckpt.CheckpointWarning)
        saved = build(case, wrapper, seed=0)
        train(case, saved, range(3))
        streamckpt.save(folder / name, saved, 3)
        file = io.BytesIO()
        torch.save(state_dicts(saved), file)

        expected = build(case, wrapper, seed=1)
        for key, state_dict in torch.load(io.BytesIO(file.getvalue()), weights_only=False).items():
            expected[key].load_state_dict(state_dict)
        found = build(case, wrapper, seed=1)
        streamckpt.load(folder / name, found)
        for state in (expected, found):
            train(case, state, range(3, 6))
    assert_same(local_parts(state_dicts(found)), local_parts(state_dicts(expected)), name)


SLOW = ("nn.", "observer.", "scheduler.", "torchao.")


@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith(SLOW)])
def test_alone(name, tmp_path):
    compare(name, "alone", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CASES if name.startswith(SLOW)])
def test_more_alone(name, tmp_path):
    compare(name, "alone", tmp_path)


def _compare_all(wrapper, folder):
    failures = []
    for name, case in CASES.items():
        try:
            if wrapper in case.only:
                compare(name, wrapper, folder)
        except Exception as error:
            failures.append(f"Failed: {name}, in {traceback.extract_tb(error.__traceback__)[1].line}: {error!r:.200}")
    assert not failures, "\n".join(["", *failures])


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_on_two_ranks(wrapper, tmp_path):
    passes_on_ranks(2, _compare_all, wrapper, tmp_path)


def test_no_layer_with_state_is_left_out():
    """A class has state if its own code, or a base's, makes a parameter or a buffer."""
    covered = {name.removeprefix("nn.") for name in CASES}
    # These have the one buffer that CrossEntropyLoss has, or are only bases and wrappers of others.
    covered |= {"BCELoss", "NLLLoss", "NLLLoss2d", "MultiLabelSoftMarginLoss", "MultiMarginLoss"}
    covered |= {"RNNBase", "RNNCellBase", "Container", "LinearCrossEntropyLoss"}
    covered |= {"FractionalMaxPool2d", "FractionalMaxPool3d"}  # Their one buffer is None, except in torch's own tests.
    for name, cls in classes_in(nn, nn.Module).items():
        source = "".join(inspect.getsource(base) for base in cls.__mro__[: cls.__mro__.index(nn.Module)])
        if "Parameter(" in source or "register_buffer(" in source:
            assert name in covered
