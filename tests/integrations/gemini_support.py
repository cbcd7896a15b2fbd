"""Training under Gemini, and its state as ColossalAI's own functions gather it. All of it runs on ranks."""

import copy
import importlib

import torch
import torch.distributed as dist
from torch import nn

from tests.support import models


class Counter(nn.Module):
    """Has extra state, which Gemini's own state dict leaves out."""

    calls = 0

    def forward(self, hidden):
        self.calls += self.training
        return hidden * (1 + self.calls / 16)

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


class Net(models.Net):
    """Beside tied weights and a buffer, it has a frozen layer, running statistics, a scalar and extra state."""

    def __init__(self):
        super().__init__()
        self.blocks.extend([nn.Linear(6, 6).requires_grad_(False), nn.BatchNorm1d(6), Counter()])
        self.gain = nn.Parameter(torch.tensor(1.5))

    def forward(self, tokens):
        return super().forward(tokens) * self.gain


# The options of GeminiPlugin. With a `chunk`, the chunks are sharded and have that many elements.
SETUPS = {
    "sharded": {"chunk": 96, "max_norm": 1.0},
    "one_chunk": {"chunk": 600},
    "gathered": {},
    "unsharded_in_a_step": {"chunk": 96, "shard_param_frac": 0.0, "max_prefetch": 2},
    "half_offloaded": {"chunk": 72, "offload_optim_frac": 0.5},
    "offloaded": {"chunk": 96, "offload_optim_frac": 1.0, "offload_param_frac": 1.0},
    "unpinned": {"chunk": 96, "offload_optim_frac": 1.0, "offload_param_frac": 0.5, "enable_async_reduce": False},
    "auto": {"chunk": 96, "placement_policy": "auto", "gpu_margin_mem_ratio": 0.2},
    "no_masters": {"chunk": 96, "master_weights": False},
    "no_masters_gathered": {"master_weights": False},
    "no_masters_offloaded": {
        "chunk": 96,
        "master_weights": False,
        "offload_optim_frac": 1.0,
        "offload_param_frac": 1.0,
    },
    "accumulating": {"chunk": 96, "enable_gradient_accumulation": True},
    "accumulating_gathered": {"enable_gradient_accumulation": True},
    "accumulating_offloaded": {"chunk": 96, "enable_gradient_accumulation": True, "offload_optim_frac": 1.0},
    "fp16": {"chunk": 96, "precision": "fp16", "initial_scale": 2**12, "growth_interval": 3},
    "fp16_gathered": {"precision": "fp16", "initial_scale": 2**10, "growth_interval": 3},
    "fused": {"chunk": 96, "adam": "FusedAdam"},
    "extra_dp": {"chunk": 96, "extra_dp_size": 2},
}

_plugins = []  # A plugin destroys its process groups when it is collected.


def colossalai():
    """The package, patched for the CPU unless this rank has taken a GPU."""
    if not torch.cuda.is_initialized():
        importlib.import_module("tests.support.gemini_on_cpu").patch()
    importlib.import_module("colossalai.booster.plugin")
    importlib.import_module("colossalai.nn.lr_scheduler")
    return importlib.import_module("colossalai")


def groups_of(model):
    """The frozen parameters are among them, as they are in `model.parameters()`."""
    matrices = [parameter for parameter in model.parameters() if parameter.ndim == 2]
    others = [parameter for parameter in model.parameters() if parameter.ndim != 2]
    return [{"params": matrices, "weight_decay": 0.1}, {"params": others, "weight_decay": 0.0}]


def boost(model, chunk=None, adam="HybridAdam", **options):
    """The state of a job, made as ColossalAI's tutorials make it."""
    package = colossalai()
    if chunk:
        zero_size = dist.get_world_size() // options.get("extra_dp_size", 1) // options.get("tp_size", 1)
        options["chunk_config_dict"] = {zero_size: {"chunk_size": chunk, "keep_gathered": False}}
    _plugins.append(package.booster.plugin.GeminiPlugin(**{"precision": "bf16", "search_range_m": 0} | options))
    optimizer = getattr(package.nn.optimizer, adam)(groups_of(model), lr=0.01)
    scheduler = package.nn.lr_scheduler.CosineAnnealingWarmupLR(optimizer, total_steps=12, warmup_steps=3)
    booster = package.booster.Booster(plugin=_plugins[-1])
    model, optimizer, _, _, scheduler = booster.boost(model, optimizer, lr_scheduler=scheduler)
    return {"model": model, "optim": optimizer, "sched": scheduler}


def build(setup, init=0, model_class=Net):
    colossalai()
    models.seed(init)
    state = boost(model_class(), **SETUPS[setup])
    models.seed(100 + init + dist.get_rank())
    return state


def build_plain(init=0):
    models.seed(init)
    model = Net()
    return {"model": model, "optim": torch.optim.AdamW(groups_of(model), lr=0.01)}


def backward(state):
    for _ in range(1 + state["model"].enable_gradient_accumulation):
        tokens = torch.randint(7, (8,)).cuda()
        state["optim"].backward(nn.functional.cross_entropy(state["model"](tokens).float(), tokens.roll(1)))


def step(state):
    state["optim"].step()
    state["optim"].zero_grad()
    state["sched"].step()


def train(state, steps=1):
    for _ in range(steps):
        backward(state)
        step(state)


def own_state_dict(model):
    """Gemini's own, copied: it gives views of a gathered chunk, and its own class for a frozen parameter."""
    return {name: tensor.data.clone() for name, tensor in model.state_dict(only_rank_0=False).items()}


def weights(model):
    """The parameters in the precision in which they are stepped, gathered by Gemini."""
    gather = colossalai().zero.gemini.utils.get_temp_total_chunk_on_cuda
    stepped = dict(zip(model.fp16_params, model.fp32_params or model.fp16_params, strict=True))
    found = {}
    for name, parameter in model.name2param.items():
        if parameter not in stepped:
            found[name] = parameter.data.clone()
            continue
        chunk = model.chunk_manager.get_chunk(stepped[parameter])
        place = chunk.tensors_info[stepped[parameter]]
        found[name] = gather(chunk, chunk.dtype)[place.offset : place.end].view(parameter.shape).clone()
    return found


def moments(state):
    """By parameter name, as Gemini's optimizer gathers them. Its `state_dict()` fails on a frozen parameter."""
    optimizer = state["optim"]
    names = state["model"].param2name
    trained = {key: names[tensor] for key, tensor in optimizer.id_to_real_params.items() if tensor.requires_grad}
    found = {name: dict(sorted(optimizer.collect_states(key, False).items())) for key, name in trained.items()}
    for own in found.values():
        if "step" in own:
            own["step"] = own["step"].view(())  # Gemini gives it the shape of a parameter that has one element.
    return found


def contents(state):
    """All that training has changed."""
    model = state["model"]
    scaler = getattr(state["optim"].mix_precision_mixin, "grad_scaler", None)
    found = {
        "weights": weights(model),
        "moments": moments(state),
        "buffers": dict(model.named_buffers()),
        "groups": [dict(sorted({**group, "params": None}.items())) for group in state["optim"].param_groups],
        "scaler": scaler and [scaler.scale, scaler._growth_step, scaler._hysteresis_step],
    }
    return copy.deepcopy(found)


def plain_moments(state):
    named = state["model"].named_parameters()
    return {name: dict(sorted(state["optim"].state[tensor].items())) for name, tensor in named if tensor.requires_grad}
