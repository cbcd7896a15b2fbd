"""What cannot be stored. Each test meets the refusal, follows its advice, and resumes. docs/state.md has the list."""

import collections
import dataclasses
import types

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate

import streamckpt
from streamckpt import Layout
from tests.state.test_values import Hidden
from tests.support.compare import assert_same, counting, local_parts
from tests.support.ranks import passes_on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:Sparse", "ignore:The PyTorch API of nested")


class Nested(dict):
    def __missing__(self, key):
        return self.setdefault(key, Nested())


class Flattenable(Hidden):
    def __tensor_flatten__(self):
        return ["inner"], None

    @staticmethod
    def __tensor_unflatten__(inner, context, size, stride):
        return Flattenable(inner["inner"])


class Unwrapping:
    def __init__(self, hidden):
        self.hidden = hidden

    def state_dict(self):
        return {"inner": self.hidden.inner}

    def load_state_dict(self, state):
        self.hidden = Hidden(state["inner"])


@dataclasses.dataclass
class Fields:
    total: torch.Tensor


def values(start):
    return counting(2, 2, start=start)


def in_module(tensor):
    return nn.ParameterList([tensor])


def nested(start, layout):
    return torch.nested.nested_tensor([values(start), values(start)[:1]], layout=layout)


# What is refused, words of the advice, and what follows that: the saved value from 1, and the live one from 0.
CASES = {
    "subclass": (lambda: Hidden(values(1)), "__tensor_flatten__", lambda n: Flattenable(values(n))),
    "subclass in an object": (lambda: Hidden(values(1)), "return plain", lambda n: Unwrapping(Hidden(values(n)))),
    "defaultdict": (lambda: collections.defaultdict(lambda: 1), "__missing__", lambda n: Nested(a=Nested(b=n))),
    "objects in an array": (lambda: np.array([{}]), "tolist", lambda n: np.array([{"a": n}]).tolist()),
    "nested": (lambda: nested(1, torch.strided), "unbind", lambda n: list(nested(n, torch.strided).unbind())),
    "jagged": (lambda: nested(1, torch.jagged), "unbind", lambda n: list(nested(n, torch.jagged).unbind())),
    "mkldnn": (lambda: values(1).to_mkldnn(), "to_dense", lambda n: values(n).to_mkldnn().to_dense()),
    "meta": (lambda: in_module(values(1).to("meta")), "to_empty", lambda n: filled(in_module(values(1).to("meta")), n)),
    "sparse parameter": (
        lambda: nn.Parameter(values(1).to_sparse()),
        "in a module",
        lambda n: in_module((values(n) + 1).to_sparse()),
    ),
    "gradients in a namespace": (
        lambda: types.SimpleNamespace(total=values(1).requires_grad_()),
        "dataclass",
        lambda n: Fields(values(n).requires_grad_()),
    ),
    "bulk": (lambda: bytes(60 << 20), "in tensors", lambda n: torch.full([1 << 20], n, dtype=torch.uint8)),
}


def filled(module, start):
    module.to_empty(device="cpu")[0].data.copy_(values(start))
    return module


def contents(value):
    return local_parts(value.state_dict() if hasattr(value, "state_dict") else value)


@pytest.mark.parametrize("name", CASES)
def test_the_advice_works(run, name):
    refused, advice, mended = CASES[name]
    with pytest.raises(streamckpt.UnsupportedValueError, match=f"(?s)^value.*{advice}") as raised:
        streamckpt.save(run, {"value": refused()})
    assert "subclass" not in name or "exclude" not in str(raised.value)  # That would drop weights.
    streamckpt.save(run, {"value": mended(1)})
    assert_same(contents(streamckpt.load(run, {"value": mended(0)}).state["value"]), contents(mended(1)))


@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc])
def test_compressed_sparse_tensors_need_no_remedy(run, layout):
    blocks = {"blocksize": (1, 2)} if layout in (torch.sparse_bsr, torch.sparse_bsc) else {}
    streamckpt.save(run, {"value": counting(3, 4).triu().to_sparse(layout=layout, **blocks)})
    found = streamckpt.load(run, {"value": None}).state["value"]
    assert_same([found.layout, found.to_dense()], [layout, counting(3, 4).triu()])


def _partial_sums(run):
    mesh = init_device_mesh("cpu", (2,))
    total = DTensor.from_local(values(dist.get_rank()), mesh, [Partial()])
    with pytest.raises(streamckpt.LayoutError, match="^total: .*Redistribute"):
        streamckpt.save(run, {"total": total})
    streamckpt.save(run, {"total": total.redistribute(mesh, [Replicate()])})
    assert_same(streamckpt.load(run).state["total"], values(0) + values(1))


def stepped(weight, seed, optimizer=torch.optim.Adam):
    """With gradients that differ between ranks, and at a rate of 0 so that the weight stays."""
    torch.manual_seed(10 * seed + dist.get_rank())
    model = in_module(weight)
    state = {"model": model, "optim": optimizer(model.parameters(), lr=0.0)}
    for _ in range(seed):
        step(state)
    return state


def step(state):
    weight = state["model"][0]
    weight.grad = torch.rand_like(weight)
    state["optim"].step()


class Normed(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["norm"] = parameter.grad.norm()


def _what_differs_by_rank(folder):
    rank = dist.get_rank()
    for name, weight, pattern in [("moments", values(0), "optim.state"), ("weights", values(rank), "model.0")]:
        saved = stepped(weight, 1)
        with pytest.raises(streamckpt.ReplicaMismatchError, match="differs between ranks.*\n.*per_rank="):
            streamckpt.save(folder / name, saved)
        streamckpt.save(folder / name, saved, per_rank=pattern)
        live = stepped(values(9), 0)
        streamckpt.load(folder / name, live)
        assert_same([contents(each) for each in live.values()], [contents(each) for each in saved.values()])

    # Rank 2 holds none of the weight.
    layouts = {"model.0": Layout((2, 2)).split(0, rank, 3)}
    saved = stepped(values(0)[rank : rank + 1], 1, Normed)
    streamckpt.save(folder / "norms", saved, layouts=layouts)
    live = stepped(values(9)[rank : rank + 1], 0, Normed)
    streamckpt.load(folder / "norms", live, layouts=layouts)
    if rank < 2:
        assert_same(contents(live["optim"]), contents(saved["optim"]))


def _goes_on_without_its_own_moments(folder):
    live = stepped(values(9), 0)
    with pytest.warns(streamckpt.CheckpointWarning, match="left them as they are: optim.state.model.0"):
        streamckpt.load(folder / "moments", live, on_resize="skip")
    step(live)
    assert_same(live["model"][0].data, values(0))


def test_the_advice_for_ranks_works(run, tmp_path):
    passes_on_ranks(2, _partial_sums, run)
    passes_on_ranks(3, _what_differs_by_rank, tmp_path)
    passes_on_ranks(1, _goes_on_without_its_own_moments, tmp_path)
