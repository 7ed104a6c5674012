"""The node, on stand-ins. tests/try_checkout.py tries it in ComfyUI itself."""

import copy
from unittest import mock

import convstep
import pytest
import stand_ins
import torch
from convstep.comfyui import NODE_CLASS_MAPPINGS
from oracles import error
from torch import nn
from vaes import TOLERANCE, counting, latents

pytestmark = [pytest.mark.usefixtures("no_grad"), pytest.mark.filterwarnings("error:convstep")]
OPS = stand_ins.load("comfy.ops", "comfy_ops.py")
OLDER = {"self.gamma * F": "self.gamma.to(x) * F"}
WANS = {
    "older": stand_ins.load("comfy.ldm.wan.vae", "wan.py", edits=OLDER, ops=OPS),
    "newer": stand_ins.load("comfy.ldm.wan.vae", "wan.py", "comfy_wan.py", ops=OPS),
}
SHAPES = {"encode": (1, 3, 4, 5, 8), "decode": (1, 4, 4, 2, 3)}


class VAE:
    def __init__(self, model):
        self.first_stage_model = model

    def encode(self, x):
        return self.first_stage_model.encode(x)

    def decode(self, z):
        return self.first_stage_model.decode(z)

    def decode_tiled(self, z):
        return torch.cat([self.decode(z[..., :1]), self.first_stage_model.decode(z[..., 1:])], -1)


def through_node(vae, math="exact"):
    (node,) = NODE_CLASS_MAPPINGS.values()
    assert math.lower() in node.INPUT_TYPES()["required"]["math"][0]
    (patched,) = getattr(node(), node.FUNCTION)(vae=vae, math=math)
    return patched


def wan(version="newer", dtype=torch.float16):
    return VAE(stand_ins.randomized(WANS[version].WanVAE_()).to(dtype))


def classes(vae):
    return [type(module) for module in vae.first_stage_model.modules()]


def compare(stock, patched, method, x):
    with counting() as calls:
        want = getattr(stock, method)(x)
        assert not +calls
        got = getattr(patched, method)(x)
    assert (got.dtype, got.stride()) == (want.dtype, want.stride())
    assert error(got, want) < TOLERANCE
    return +calls


@pytest.mark.parametrize("version", WANS)
@pytest.mark.parametrize("method", SHAPES)
def test_wan_is_fused_with_the_weights_that_comfyui_casts(device, version, method):
    stock = wan(version, torch.float32)  # and on the CPU, as in low-memory mode
    patched, before = through_node(stock), classes(stock)
    for module in stock.first_stage_model.modules():
        if isinstance(module, (nn.Conv2d, nn.Conv3d)):
            module.weight_function = [lambda weight: weight + weight.flip(0)]  # a LoRA
    calls = compare(stock, patched, method, latents(device, shape=SHAPES[method]))
    assert calls.items() >= {"3x3x3": 18, "residual": 6, "channels-last": 18, "norm_silu": 12}.items()
    assert calls["1x3x3"] == 3 * (method == "decode")
    assert classes(stock) == before


def test_tiles_and_calls_within_calls_are_served():
    stock = wan()
    assert (
        compare(stock, through_node(stock), "decode_tiled", latents(shape=SHAPES["decode"]))["residual"] == 12
    )


def test_each_vae_keeps_its_own_math():
    def maths(vae):
        with mock.patch.object(convstep._native, "conv3d", wraps=convstep._native.conv3d) as conv3d:
            vae.decode(latents(shape=SHAPES["decode"]))
        return {call.args[-2] for call in conv3d.call_args_list}

    stock = wan()
    fast = through_node(stock, "Fast")
    exact = through_node(fast)
    assert [maths(each) for each in (fast, exact, stock, copy.deepcopy(fast))] == [{1}, {0}, set(), {1}]
    convstep.patch(stock.first_stage_model, math="fast")
    assert [maths(each) for each in (exact, stock)] == [{0}, {1}]


@pytest.mark.parametrize("interrupt", [OPS.InterruptProcessingException, KeyboardInterrupt])
def test_an_interrupt_is_heard_within_a_block_and_leaves_the_model_stock(interrupt):
    stock, z = wan(), latents(shape=SHAPES["decode"])
    patched, before = through_node(stock), classes(stock)
    poll = mock.Mock(side_effect=[None, None, None, interrupt])
    with mock.patch.object(OPS, "poll", poll), counting() as calls, pytest.raises(interrupt):
        patched.decode(z)
    assert calls["3x3x3"] == 2
    assert classes(stock) == before
    assert compare(stock, patched, "decode", z)["residual"] == 6


def test_an_interrupt_is_not_taken_for_a_failed_trial():
    stock = VAE(stand_ins.load("comfy.ldm.wan.vae", "wan.py", ops=OPS).WanVAE_())
    interrupt, before = OPS.InterruptProcessingException, classes(stock)
    with mock.patch.object(OPS, "poll", side_effect=interrupt), pytest.raises(interrupt):
        through_node(stock)
    assert classes(stock) == before


def test_what_other_nodes_do_to_the_model_holds():
    stock, z = wan(), latents(shape=SHAPES["decode"])
    patched, decoder = through_node(stock), stock.first_stage_model.decoder
    decoder.middle[2] = copy.deepcopy(decoder.middle[2])
    assert compare(stock, patched, "decode", z)["residual"] == 6
    conv = decoder.middle[0].residual[2]
    conv.forward_comfy_cast_weights = lambda x, **options: (
        -type(conv).forward_comfy_cast_weights(conv, x, **options)
    )
    calls = compare(stock, patched, "decode", z)
    assert (calls["3x3x3"], calls["residual"]) == (18, 3)


@pytest.mark.parametrize("autopad", [None, "causal_zero"])
@pytest.mark.parametrize("padding", [0, (0, 1, 1), 1])
def test_other_vaes_get_the_plain_tier(device, autopad, padding):
    conv = OPS.Conv3d(8, 8, 3, padding=padding)
    conv.weight_function, conv.decode = [torch.neg], lambda x: conv(x, autopad=autopad)
    stock = VAE(conv)
    patched = through_node(stock)
    for frames in (1, 2, 3, 4) if autopad else (3, 4):
        calls = compare(stock, patched, "decode", latents(device, shape=(1, 8, frames, 4, 5)))
        assert (calls["3x3x3"] > 0) == (frames > 2 or padding != 1)


def test_a_vae_with_nothing_to_serve_passes_through(caplog):
    class Direct(OPS.Conv3d):
        def forward(self, x):
            return nn.functional.conv3d(x, self.weight)

    for model, reason in [
        (None, "no 3x3x3 convolution"),
        (OPS.Conv2d(4, 4, 3), "no 3x3x3 convolution"),
        (Direct(4, 4, 3), "convolves by itself"),
    ]:
        caplog.clear()
        stock = VAE(model)
        assert through_node(stock) is stock
        assert reason in caplog.text
