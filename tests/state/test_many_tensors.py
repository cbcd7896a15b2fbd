"""What a restore costs for each tensor, and that its short cuts leave out nothing that a module could notice."""

import gc
import sys
import tracemalloc
import types

import pytest
import torch
from torch import nn

import streamckpt


def parameter_list(count):
    return {"model": nn.ParameterList([torch.randn(4) for _ in range(count)])}


def plain_dict(count):
    return {"tensors": {f"tensor{number}": torch.randn(4) for number in range(count)}}


def layers_with_adamw(count):
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(count // 8)))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(2)).sum().backward()
    optimizer.step()
    return {"model": model, "optim": optimizer}


def peak_of_load(run, state):
    streamckpt.save(run, state)
    gc.collect()
    tracemalloc.start()
    try:
        streamckpt.load(run, state)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("make_state", "most_bytes"), [(parameter_list, 2200), (plain_dict, 2000), (layers_with_adamw, 2800)]
)
def test_a_load_takes_little_memory_for_each_tensor(tmp_path, make_state, most_bytes):
    peak_of_load(tmp_path / "first", make_state(8))  # It pays for the imports.
    few = peak_of_load(tmp_path / "few", make_state(160))
    many = peak_of_load(tmp_path / "many", make_state(800))
    assert (many - few) / (800 - 160) < most_bytes


def two_layers():
    return nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 2)))


def test_torchs_load_is_left_out_if_it_has_nothing_to_do(tmp_path):
    saved = two_layers()
    streamckpt.save(tmp_path, {"model": saved})
    model = two_layers()
    called = set()
    sys.setprofile(lambda frame, event, argument: called.add(frame.f_code))
    try:
        streamckpt.load(tmp_path, {"model": model})
    finally:
        sys.setprofile(None)
    assert nn.Module.state_dict.__code__ in called
    assert nn.Module.load_state_dict.__code__ not in called
    torch.testing.assert_close(model.state_dict(), saved.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("way", ["pre-hook", "post-hook", "root's method", "layer's method", "base class's method"])
def test_any_load_code_of_the_users_still_runs(tmp_path, monkeypatch, way):
    streamckpt.save(tmp_path, {"model": two_layers()})
    model = two_layers()
    layer = model[1][0]
    calls = []

    def note(module, *arguments):
        calls.append(module)

    if way == "pre-hook":
        layer.register_load_state_dict_pre_hook(note)
    elif way == "post-hook":
        layer.register_load_state_dict_post_hook(note)
    elif way == "root's method":
        model.load_state_dict = types.MethodType(note, model)
    elif way == "layer's method":
        layer._load_from_state_dict = types.MethodType(note, layer)
    else:
        monkeypatch.setattr(nn.Module, "_load_from_state_dict", note)
    streamckpt.load(tmp_path, {"model": model})
    assert calls.count(model if way == "root's method" else layer) == 1


def test_a_state_dict_of_copies_still_reaches_the_module(tmp_path):
    def clone_all(module, state_dict, prefix, metadata):
        state_dict.update({key: tensor.detach().clone() for key, tensor in state_dict.items()})

    saved = two_layers()
    streamckpt.save(tmp_path, {"model": saved})
    model = two_layers()
    model.register_state_dict_post_hook(clone_all)
    streamckpt.load(tmp_path, {"model": model})
    torch.testing.assert_close(list(model.parameters()), list(saved.parameters()), rtol=0, atol=0)


def test_a_state_cannot_be_saved_during_its_restore_or_after_an_interrupt(tmp_path):
    state = {"model": two_layers()}
    streamckpt.save(tmp_path / "good", state)

    def save_and_interrupt(*arguments):
        with pytest.raises(streamckpt.UsageError, match="partly restored"):
            streamckpt.save(tmp_path / "during", state)
        raise KeyboardInterrupt

    with state["model"].register_load_state_dict_post_hook(save_and_interrupt), pytest.raises(KeyboardInterrupt):
        streamckpt.load(tmp_path / "good", state)
    with pytest.raises(streamckpt.UsageError, match="partly restored"):
        streamckpt.save(tmp_path / "after", state)
    streamckpt.load(tmp_path / "good", state)
    streamckpt.save(tmp_path / "mended", state)


@pytest.mark.parametrize("is_enabled", [True, False])
def test_a_load_that_fails_leaves_the_garbage_collector_as_it_was(tmp_path, is_enabled):
    streamckpt.save(tmp_path, {"model": two_layers()})
    if not is_enabled:
        gc.disable()
    try:
        with pytest.raises(streamckpt.UnsupportedValueError, match="model.0.weight: it is on the meta device"):
            streamckpt.load(tmp_path, {"model": two_layers().to("meta")})
        assert gc.isenabled() == is_enabled
    finally:
        gc.enable()


def test_the_garbage_collector_runs_again_by_the_time_that_objects_load_themselves(tmp_path):
    model = two_layers()
    streamckpt.save(tmp_path, {"model": model})
    was_enabled = []
    model.register_load_state_dict_post_hook(lambda *_: was_enabled.append(gc.isenabled()))

    streamckpt.load(tmp_path, {"model": model})

    assert was_enabled == [True]
