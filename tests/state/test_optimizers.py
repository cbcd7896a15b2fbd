"""Optimizers, their schedulers and their wrappers resume exactly, in one process."""

import copy
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler as schedulers

import streamckpt
from tests.support import models
from tests.support.compare import assert_same
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.usefixtures("mode")

NAMES = "Adadelta Adafactor Adagrad Adam Adamax AdamW ASGD LBFGS Muon NAdam RAdam RMSprop Rprop"
OPTIMIZERS = {name: getattr(optim, name) for name in NAMES.split()} | {
    "SGD": partial(optim.SGD, lr=0.1, momentum=0.9),
    "fused": partial(optim.AdamW, fused=True),
    "tensor lr": lambda params: optim.Adam(params, lr=torch.tensor(0.01), amsgrad=True),
}


def mlp(init, dtype=torch.float32):
    torch.manual_seed(init)
    return nn.Sequential(nn.Linear(4, 5, bias=False), nn.Tanh(), nn.Linear(5, 3, bias=False)).to(dtype)


def fit(model, optimizer, steps, *others):
    """Takes some steps. `others` are stepped after the optimizer, as schedulers are."""

    def closure():
        optimizer.zero_grad()
        loss = model(torch.linspace(-1, 1, 8).view(2, 4).to(model[0].weight.dtype)).sub(1).square().sum()
        loss.backward()
        return loss

    for _ in range(steps):
        optimizer.step(closure)
        for other in others:
            other.step()


@pytest.mark.parametrize("dirty", [False, True], ids=["fresh", "already stepped"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_resumes_exactly(run, name, dirty):
    def make(init):
        model = mlp(init)
        return model, OPTIMIZERS[name](model.parameters())

    model, optimizer = make(0)
    fit(model, optimizer, 3)
    streamckpt.save(run, {"model": model, "optim": optimizer})
    assert_same(streamckpt.load(run).state["optim"], optimizer.state_dict())
    other, other_optimizer = make(1)
    if dirty:
        fit(other, other_optimizer, 5)
    streamckpt.load(run, {"optim": other_optimizer, "model": other})
    fit(model, optimizer, 3)
    fit(other, other_optimizer, 3)
    assert_same([other.state_dict(), other_optimizer.state_dict()], [model.state_dict(), optimizer.state_dict()])


def _finish(run):
    state = models.build(init=1)
    with streamckpt.Checkpointer(run, state) as ckpt:
        assert ckpt.resume() == 3
    models.train(state, 3)
    return models.contents(state)


@pytest.mark.parametrize("gradients", [False, True])
def test_a_new_process_continues_an_unbroken_run(run, gradients):
    state = models.build()
    models.train(state, 3)
    if gradients:
        for parameter in state["model"].parameters():
            parameter.grad = torch.ones_like(parameter)
    streamckpt.save(run, state, 3)
    streamckpt.load(run, state)
    for parameter in state["model"].parameters():
        if gradients:
            assert parameter.grad.eq(1).all()
        else:
            assert parameter.grad is None
    unbroken = models.build()
    models.train(unbroken, 6)
    assert_same(on_ranks(0, _finish, run)[0], models.contents(unbroken))


def test_saving_before_the_first_step_changes_nothing_and_restores_no_state(run):
    plain = models.build()
    models.train(plain, 2)
    state = models.build()
    streamckpt.save(run, state)
    models.train(state, 2)
    assert_same(models.contents(state), models.contents(plain))
    streamckpt.load(run, state)
    assert not state["optim"].state


SCHEDULERS = {
    "warm-up and cosine": lambda o: schedulers.SequentialLR(
        o, [schedulers.LinearLR(o, 0.1, total_iters=3), schedulers.CosineAnnealingLR(o, 12)], [3]
    ),
    "multi-step": lambda o: schedulers.MultiStepLR(o, [2, 8]),
    "one cycle": lambda o: schedulers.OneCycleLR(o, 0.1, total_steps=20),
    "cyclic": lambda o: schedulers.CyclicLR(o, 0.01, 0.1, 3, cycle_momentum=False),
    "lambda": lambda o: schedulers.LambdaLR(o, lambda step: 1 / (step + 1)),
    "restarts": lambda o: schedulers.CosineAnnealingWarmRestarts(o, 4),
}


@pytest.mark.parametrize("order", [("model", "optim", "sched"), ("sched", "optim", "model")])
@pytest.mark.parametrize("lr", [float, torch.tensor])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_the_learning_rate_goes_on_as_it_would_have(run, name, lr, order):
    def make():
        model = mlp(0)
        optimizer = optim.AdamW(
            [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": lr(0.5)}], lr(0.1)
        )
        state = {"model": model, "optim": optimizer, "sched": SCHEDULERS[name](optimizer)}
        return {key: state[key] for key in order}

    def rates(state):
        for _ in range(6):
            fit(state["model"], state["optim"], 1, state["sched"])
            yield [float(group["lr"]) for group in state["optim"].param_groups]

    state = make()
    resumed = make()
    list(rates(state))
    streamckpt.save(run, state)
    streamckpt.load(run, resumed)
    assert list(rates(resumed)) == list(rates(state))


def test_two_optimizers_a_scaler_and_an_average(run):
    def make(init):
        model = mlp(init)
        first = optim.Adam(model[0].parameters())
        second = optim.SGD(model[2].parameters(), 0.1, momentum=0.5)
        scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        average = optim.swa_utils.AveragedModel(model)
        plateau = schedulers.ReduceLROnPlateau(first, patience=1)
        return {"model": model, "optims": [first, second], "scaler": scaler, "average": average, "plateau": plateau}

    def advance(state):
        for _ in range(3):
            state["scaler"].scale(state["model"](torch.ones(4)).sum()).backward()
            for optimizer in state["optims"]:
                state["scaler"].step(optimizer)
                optimizer.zero_grad()
            state["scaler"].update()
            state["average"].update_parameters(state["model"])
            state["plateau"].step(1.0)
        objects = [state["model"], *state["optims"], state["scaler"], state["average"], state["plateau"]]
        return [each.state_dict() for each in objects]

    state = make(0)
    resumed = make(1)
    advance(state)
    streamckpt.save(run, state)
    streamckpt.load(run, resumed)
    assert_same(advance(resumed), advance(state))


class MasterWeights:
    """Steps fp32 copies of bf16 parameters. Like many such wrappers, it leaves them out of its state dict."""

    def __init__(self, params):
        self.params = list(params)
        self.masters = [param.detach().float() for param in self.params]
        self.inner = optim.Adam(self.masters, 0.01)

    def zero_grad(self):
        for param in self.params:
            param.grad = None

    def step(self, closure):
        closure()
        for param, master in zip(self.params, self.masters, strict=True):
            master.grad = param.grad.float()
        self.inner.step()
        for param, master in zip(self.params, self.masters, strict=True):
            param.data.copy_(master)

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


class InAList(MasterWeights):
    """Keeps its inner optimizer in a list."""

    @property
    def inner(self):
        return self.optimizers[0]

    @inner.setter
    def inner(self, optimizer):
        self.optimizers = [optimizer]


class SharesGroups(optim.Optimizer):
    """As SAM does: the state that matters is in an inner optimizer, which state_dict() does not reach."""

    def __init__(self, params):
        super().__init__(params, {})
        self.base = optim.Adam(self.param_groups, 0.01)
        self.param_groups = self.base.param_groups

    def step(self, closure):
        self.base.step(closure)
        self.param_groups[0]["lr"] *= 0.9


class WideState(optim.Optimizer):
    """Its state is not of its parameters' dtype, and not all tensors."""

    def __init__(self, params):
        super().__init__(params, {})

    def step(self, closure):
        closure()
        calls = self.state.pop("calls", 0) + 1
        for param in self.param_groups[0]["params"]:
            state = self.state[param]
            state.setdefault("sum", torch.zeros_like(param, dtype=torch.float32)).add_(param.grad.float() / 3)
            state.update(signs=param.grad.sign().to(torch.int8), mode="fast", trail=[*state.get("trail", []), 1])
            param.data.sub_(state["sum"] / calls, alpha=0.01)
        self.state["calls"] = calls


@pytest.mark.parametrize("kind", [MasterWeights, InAList, SharesGroups, WideState])
def test_wrappers_and_state_of_other_types(run, kind):
    model = mlp(0, torch.bfloat16)
    other = mlp(1, torch.bfloat16)
    optimizer = kind(model.parameters())
    other_optimizer = kind(other.parameters())
    fit(model, optimizer, 3)
    streamckpt.save(run, {"model": model, "optim": optimizer})
    streamckpt.load(run, {"model": other, "optim": other_optimizer})
    for _ in range(2):
        assert_same(other.state_dict(), model.state_dict())
        assert_same(other_optimizer.state_dict(), optimizer.state_dict())
        fit(model, optimizer, 4)
        fit(other, other_optimizer, 4)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("make", [optim.SparseAdam, partial(optim.SGD, lr=0.1, momentum=0.9)])
def test_sparse_gradients(run, make):
    def advance(model, optimizer):
        for rows in ([1, 1], [2]):
            optimizer.zero_grad()
            model(torch.tensor(rows)).square().sum().backward()
            optimizer.step()

    model = nn.Embedding(4, 2, sparse=True)
    other = nn.Embedding(4, 2, sparse=True)
    optimizer = make(model.parameters())
    other_optimizer = make(other.parameters())
    advance(model, optimizer)
    streamckpt.save(run, {0: model, 1: optimizer})
    streamckpt.load(run, {0: other, 1: other_optimizer})
    advance(model, optimizer)
    advance(other, other_optimizer)
    assert_same(other.weight, model.weight)


def test_state_follows_names_when_the_order_changes(run):
    model = mlp(0)
    other = mlp(1)
    optimizer = optim.Adam(model.parameters())
    reversed_optimizer = optim.Adam(list(other.parameters())[::-1])
    fit(model, optimizer, 2)
    streamckpt.save(run, {"model": model, "optim": optimizer})
    streamckpt.load(run, {"model": other, "optim": reversed_optimizer})
    assert_same(
        [reversed_optimizer.state[p] for p in other.parameters()], [optimizer.state[p] for p in model.parameters()]
    )


@pytest.mark.parametrize("saved_with_model", [False, True])
def test_state_follows_positions_when_one_side_has_no_model(run, saved_with_model):
    model = mlp(0)
    other = mlp(1)
    optimizer = optim.Adam(model.parameters())
    other_optimizer = optim.Adam(other.parameters())
    fit(model, optimizer, 2)
    saved = {"optim": optimizer}
    live = {"optim": other_optimizer}
    if saved_with_model:
        saved["model"] = model
    else:
        live["model"] = other
    streamckpt.save(run, saved)
    before = copy.deepcopy(other.state_dict())
    streamckpt.load(run, live, strict=saved_with_model)
    assert_same(other_optimizer.state_dict(), optimizer.state_dict())
    assert_same(other.state_dict(), before)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda model: optim.Adamax(model.parameters()), "optim is a Adamax, but a Adam was saved"),
        (lambda model: optim.SGD(model.parameters()), "optim is a SGD, but a Adam was saved"),
        (
            lambda model: optim.Adam([{"params": model[0].parameters()}, {"params": []}]),
            "Not in the state: optim.state.model.2.weight",
        ),
        (
            lambda model: optim.Adam(model.parameters()),
            "model.0.weight and model.2.weight, which were saved with different",
        ),
    ],
)
def test_an_optimizer_that_does_not_fit_is_refused(run, make, message):
    model = mlp(0)
    optimizer = optim.Adam([{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 1.0}])
    fit(model, optimizer, 1)
    streamckpt.save(run, {"model": model, "optim": optimizer})
    with pytest.raises(streamckpt.StateMismatchError, match=message):
        streamckpt.load(run, {"model": model, "optim": make(model)})


def test_an_optimizer_alone_follows_its_own_parameter_names(run):
    model = mlp(0)
    other = mlp(1)
    optimizer = optim.Adam(model.parameters())
    reversed_optimizer = optim.Adam(list(other.named_parameters())[::-1])
    fit(model, optimizer, 2)
    streamckpt.save(run, {"model": model, "optim": optimizer})
    streamckpt.load(run, {"optim": reversed_optimizer})
    assert_same(reversed_optimizer.state[other[0].weight], optimizer.state[model[0].weight])


def test_a_wrapper_alone_restores_its_master_weights(run):
    model = mlp(0, torch.bfloat16)
    other = mlp(1, torch.bfloat16)
    optimizer = InAList(model.parameters())
    live = InAList(other.parameters())
    fit(model, optimizer, 2)
    streamckpt.save(run, {"optim": optimizer})
    streamckpt.load(run, {"optim": live})
    assert_same(live.masters, optimizer.masters)


@pytest.mark.parametrize("kind", [optim.Adafactor, optim.Adam])
def test_state_of_any_shape_is_cast_with_its_parameter(run, tmp_path, kind):
    def make(dtype):
        model = nn.ParameterDict({"matrix": torch.ones(2, 3), "scalar": torch.ones(())}).to(dtype)
        return {"model": model, "optim": kind(model.parameters())}

    state = make(torch.float32)
    live = make(torch.bfloat16)
    sum(each.sum() for each in state["model"].values()).backward()
    state["optim"].step()
    streamckpt.save(run, state)
    streamckpt.merge(run, tmp_path / "narrow", format="streamckpt", dtype="bf16")
    for url, cast in ((run, True), (tmp_path / "narrow", False)):
        streamckpt.load(url, live, cast=cast)
        found = {(key == "step", value.dtype) for own in live["optim"].state.values() for key, value in own.items()}
        assert found == {(True, torch.float32), (False, torch.bfloat16)}


@pytest.mark.parametrize("key", ["wrapped", "params", "other_state"])
def test_a_key_that_would_be_taken_for_one_of_ours_is_refused(run, key):
    class Outer(optim.SGD):
        def state_dict(self):
            return super().state_dict() | {key: 1}

    outer = Outer([torch.zeros(1)])
    outer.inner = optim.SGD([torch.zeros(1)])
    with pytest.raises(streamckpt.UnsupportedValueError, match=f"optim: .*'{key}', which is reserved"):
        streamckpt.save(run, {"optim": outer})


def test_a_live_tensor_that_two_optimizers_share_takes_only_one_saved_value(run):
    def adam(settings):
        return optim.Adam([nn.Parameter(torch.ones(2))], **settings)

    def tensors(lr, *betas):
        return {"lr": torch.tensor(lr), "betas": tuple(map(torch.tensor, betas))}

    saved = {"a": adam(tensors(0.1, 0.9, 0.99)), "b": adam(tensors(0.5, 0.5, 0.6))}
    streamckpt.save(run, saved)
    shared = tensors(0.3, 0.3, 0.3)
    live = {"a": adam(shared), "b": adam(shared)}
    streamckpt.load(run, live)
    assert_same([each.state_dict() for each in live.values()], [each.state_dict() for each in saved.values()])
