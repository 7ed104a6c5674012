"""The plug-ins, in stand-ins for the engines: modules of the same names, whose functions record each call."""

import logging
import os
import subprocess
import sys
import types
from importlib.metadata import EntryPoint
from pathlib import Path

import _convstep_plugins
import pytest
import torch
from convstep import _plugins, sglang, vllm
from oracles import conv1d_data, indices, normal

STOCK = "the engine's own"
VLLM = """
def causal_conv1d_fn(x, weight, bias, conv_states, query_start_loc, cache_indices=None, null_block_id=0):
    return STOCK
def causal_conv1d_update(x, conv_state, weight, bias=None, activation=None, conv_state_indices=None,
                         null_block_id=0, out=None, added_later=None):
    return STOCK
"""
SGLANG = {
    "sglang.kernels.ops.mamba.causal_conv1d_triton": """
def causal_conv1d_fn(x, weight, bias, conv_states, query_start_loc, seq_lens_cpu, **kwargs):
    return STOCK
def causal_conv1d_update(x, conv_state, weight, bias=None, activation=None, retrieve_next_token=None):
    return STOCK
""",
    "sglang.kernels.ops.mamba": """
def causal_conv1d_update(x, conv_state, weight, bias_, silu_activation, cache_seqlens, conv_state_indices,
                         pad_slot_id):
    return STOCK
def causal_conv1d_fwd(x, weight, bias_, conv_states, query_start_loc, cache_indices, has_initial_state,
                      silu_activation, pad_slot_id):
    return STOCK
""",
    "sglang.srt.plugins.hook_registry": """
import functools, sys
class HookType:
    AROUND = "around"
class HookRegistry:
    def register(target, hook, kind):
        assert kind == "around"
        module, name = target.rsplit(".", 1)
        names = vars(sys.modules[module])
        names[name] = functools.partial(hook, names[name])
""",
}


@pytest.fixture
def install(monkeypatch):
    """Makes a module from its source, with the plug-in switched on and nothing logged so far."""
    monkeypatch.setenv("CONVSTEP_PLUGIN", "1")
    monkeypatch.setattr(_plugins, "_logged", set())

    def install(name, source):
        module = types.ModuleType(name)
        module.STOCK = STOCK
        exec(source, vars(module))
        monkeypatch.setitem(sys.modules, name, module)
        return module

    return install


def load(group):
    """As an engine does, from what pyproject.toml declares."""
    lines = (Path(__file__).parents[2] / "pyproject.toml").read_text().splitlines()
    target = lines[lines.index(f'[project.entry-points."{group}"]') + 1].split('"')[1]
    EntryPoint("convstep", target, group).load()()


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def test_unless_switched_on_they_import_nothing():
    code = (
        "import sys, _convstep_plugins as plugins; plugins.vllm(); plugins.sglang();"
        "sys.exit(bool({'convstep', 'torch', 'vllm', 'sglang'} & set(sys.modules)))"
    )
    environment = {name: each for name, each in os.environ.items() if name != "CONVSTEP_PLUGIN"}
    assert subprocess.run([sys.executable, "-c", code], env=environment).returncode == 0


@pytest.mark.parametrize(("value", "is_on"), [("", False), ("0", False), ("Off", False), ("TRUE", True)])
def test_the_switch(install, monkeypatch, value, is_on):
    engine = install(_plugins.VLLM_MODULE, VLLM)
    stock = engine.causal_conv1d_fn
    monkeypatch.setenv("CONVSTEP_PLUGIN", value)
    load("vllm.general_plugins")
    assert (engine.causal_conv1d_fn is not stock) == is_on


def test_a_switch_that_means_nothing(monkeypatch):
    monkeypatch.setenv("CONVSTEP_PLUGIN", "vlm")
    with pytest.raises(ValueError, match="CONVSTEP_PLUGIN is 'vlm'"):
        _convstep_plugins.sglang()


def test_vllm_is_served_also_where_it_has_imported_the_functions_already(device, install, caplog):
    caplog.set_level(logging.INFO)
    engine, mixer = install(_plugins.VLLM_MODULE, VLLM), install("a_mixer", "")
    stock = mixer.update = engine.causal_conv1d_update
    for _ in range(2):
        load("vllm.general_plugins")
    assert mixer.update.__wrapped__ is stock

    x, pool, weight, bias = conv1d_data(device)
    offsets, slots, want_pool = indices([0, 2, 5], device), indices([4, 0, 1, 2, 3], device), pool.clone()
    want = vllm.causal_conv1d_fn(x.t(), weight, bias, want_pool, offsets, slots)
    assert_same(engine.causal_conv1d_fn(x.t(), weight, bias, pool, offsets, slots), want)
    for _ in range(2):
        want = vllm.causal_conv1d_update(x.clone(), want_pool, weight, bias, "silu", slots, null_block_id=2)
        assert_same((mixer.update(x.clone(), pool, weight, bias, "silu", slots, 2), pool), (want, want_pool))
    assert [each.split(".")[-1] for each in caplog.messages] == ["causal_conv1d_fn", "causal_conv1d_update"]


def test_a_refused_call_goes_to_the_engine_untouched_and_is_logged_once(install, caplog):
    engine = install(_plugins.VLLM_MODULE, VLLM)
    load("vllm.general_plugins")
    x, pool, weight, _ = conv1d_data("cpu")
    before = x.clone(), pool.clone()
    for size in (9, 10):
        assert engine.causal_conv1d_update(x, pool, normal(72, size)) is STOCK
        assert engine.causal_conv1d_update(x, pool, weight, added_later=size) is STOCK
        assert engine.causal_conv1d_update(x.to("meta"), pool, weight) is STOCK
    assert_same((x, pool), before)
    for message, reason in zip(caplog.messages, ["weight", "added_later", "meta"], strict=True):
        assert reason in message


def test_under_torch_compile_the_engine_keeps_its_kernel(install, caplog):
    engine = install(_plugins.VLLM_MODULE, VLLM.replace("STOCK", "x + 1"))
    load("vllm.general_plugins")
    x, pool, weight, _ = conv1d_data("cpu")
    step = torch.compile(
        lambda: engine.causal_conv1d_update(x, pool, weight), backend="eager", fullgraph=True
    )
    assert_same(step(), x + 1)
    assert "torch.compile" in caplog.text


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (VLLM.replace("null_block_id=0", "pad_slot_id=-1"), "slot 0"),
        (f"__name__ = 'vllm.cpu'\n{VLLM}", "replaced by a function of vllm.cpu"),
    ],
)
def test_a_vllm_with_other_conventions_is_left_alone(install, caplog, source, reason):
    engine = install(_plugins.VLLM_MODULE, source)
    before = dict(vars(engine))
    load("vllm.general_plugins")
    assert vars(engine) == before
    assert reason in caplog.text


def test_sglang_is_served_at_each_of_its_four_doors(device, install, caplog):
    triton, op, _ = (install(*each) for each in SGLANG.items())
    load("sglang.srt.plugins")
    x, pool, weight, bias = conv1d_data(device)
    offsets, slots, want_pool = indices([0, 2, 5], device), indices([4, -1, 0, 2, 3], device), pool.clone()

    want = sglang.causal_conv1d_fn(x.t(), weight, bias, want_pool, offsets, [2, 3])
    assert_same(
        (triton.causal_conv1d_fn(x.t(), weight, bias, pool, offsets, [2, 3]), pool), (want, want_pool)
    )
    rows, prompts = (indices([0, 2, 4], device), slots, slots >= 0), x.t().contiguous()
    want = sglang.causal_conv1d_fn(prompts, weight, bias, want_pool, rows[0], None, *rows[1:])
    want[:, 2:] = prompts[:, 2:]  # the op overwrites x, except in a padding row and past the last row
    op.causal_conv1d_fwd(prompts, weight, bias, pool, *rows, True, -1)
    assert_same((prompts, pool), (want, want_pool))
    want = sglang.causal_conv1d_update(x, want_pool, weight, bias, "silu")
    assert_same((triton.causal_conv1d_update(x, pool, weight, bias, "silu"), pool), (want, want_pool))
    want = sglang.causal_conv1d_update(x, want_pool, weight, bias, "silu", None, slots)
    want[1] = x[1]
    op.causal_conv1d_update(x[..., None], pool, weight, bias, True, None, slots, -1)
    assert_same((x, pool), (want, want_pool))
    assert not caplog.messages

    assert triton.causal_conv1d_update(x, pool, weight, retrieve_next_token=slots) is STOCK
    assert op.causal_conv1d_update(x[..., None], pool, weight, bias, True, slots, None, -1) is STOCK
    assert op.causal_conv1d_update(x[..., None], pool, weight[:, :2], bias, True, None, None, -1) is STOCK
    assert op.causal_conv1d_fwd(x[..., None], weight, bias, pool, None, None, None, True, -1) is STOCK
    assert op.causal_conv1d_fwd(prompts, weight[:, :2], bias, pool, *rows, True, -1) is STOCK
    assert_same(pool, want_pool)
    assert "retrieve_next_token" in caplog.messages[0]
