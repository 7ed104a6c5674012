"""Wan's own classes, by a stand-in. tests/try_checkout.py tries the real ones."""

import copy
from types import SimpleNamespace

import convstep
import pytest
import stand_ins
import torch
from oracles import error
from vaes import TOLERANCE, counting, latents

pytestmark = [pytest.mark.usefixtures("no_grad"), pytest.mark.filterwarnings("error:convstep")]
WAN = stand_ins.load("some_project.video_vae", "wan.py")
SHAPES = {"encode": (2, 3, 4, 5, 8), "decode": (2, 4, 4, 2, 3)}
FUSED = {"3x3x3": 18, "residual": 6, "channels-last": 18, "norm_silu": 12}


def build(source=WAN, device="cpu", dtype=torch.float16):
    return stand_ins.randomized(source.WanVAE_()).to(device, dtype)


@pytest.mark.parametrize("method", SHAPES)
def test_a_copy_under_any_name_is_fused(device, method):
    stock, patched, x = build(device=device), build(device=device), latents(device, shape=SHAPES[method])
    assert not convstep.patch(patched).left
    with counting() as calls:
        got = getattr(copy.deepcopy(patched), method)(x)
    assert error(got, getattr(stock, method)(x)) < TOLERANCE
    assert got.is_contiguous()
    assert calls.items() >= FUSED.items()


@pytest.mark.parametrize("holder", ["wrapper", "pipeline"])
def test_wrappers_run_fp32_weights_under_autocast(device, holder):
    wrapper = WAN.WanVAE(build(device=device, dtype=torch.float32))
    held = wrapper if holder == "wrapper" else SimpleNamespace(vae=wrapper, model=torch.nn.Linear(1, 1))
    z = latents(device, torch.float32, SHAPES["decode"])
    want = wrapper.decode(z)
    assert ("model.decoder" if holder == "wrapper" else "vae.model.decoder") in convstep.patch(held).served
    with counting() as calls:
        got = wrapper.decode(z)
    assert calls["3x3x3"] == calls["channels-last"] == 18
    assert got.dtype == want.dtype
    assert error(got, want) < TOLERANCE
    convstep.unpatch(held)
    assert type(wrapper.model.decoder) is WAN.Decoder3d


@pytest.mark.parametrize(
    ("edits", "reason"),
    [
        ({"y + self.shortcut(x)": "y + self.shortcut(x) * 0.9"}, "differs from stock"),
        ({"missing, 0))": "missing, 0), 'replicate')"}, "differs from stock"),
        ({"y, history)": "y, history if feat_idx[0] != 3 else None)"}, "differs from stock"),
        ({"(y if history is None else torch.cat([history, y], 2))": "y"}, "differs from stock"),
        ({"x, cache_x=None)": "x, cache_x=None, halo=None)"}, "takes the arguments x, cache_x, halo"),
        # Neither of these two shows with the values that a trial has.
        ({"missing, 0))": "missing, 0), value=self.output_padding[0])"}, "depends on output_padding"),
        ({"F.normalize(x)": "F.normalize(x) * RANKS", "ops = ": "RANKS = 1\nops = "}, "depends on RANKS"),
        ({"temperal_upsample=()": "upsample=()"}, "raised TypeError"),
    ],
)
def test_a_changed_copy_gets_the_plain_tier(edits, reason):
    vae = build(stand_ins.load("a_fork", "wan.py", edits=edits))
    z = latents(shape=SHAPES["decode"])
    want = vae.decode(z)
    with pytest.warns(UserWarning, match="a_fork has changed Wan's Decoder3d"):
        assert reason in convstep.patch(vae.decoder).left[""]
    with counting() as calls:
        assert error(vae.decode(z), want) < TOLERANCE
    assert +calls == {"3x3x3": 18}


def test_a_class_that_no_trial_has_run_keeps_its_forward():
    class ResidualBlock(WAN.ResidualBlock):
        def forward(self, x, feat_cache=None, feat_idx=None):
            return -super().forward(x, feat_cache, feat_idx)

    vae, z = build(), latents(shape=SHAPES["decode"])
    vae.decoder.middle[0].__class__ = ResidualBlock
    want = vae.decode(z)
    assert "forward of its own" in convstep.patch(vae).left["decoder.middle.0"]
    with counting() as calls:
        assert error(vae.decode(z), want) < TOLERANCE
    assert (calls["3x3x3"], calls["residual"]) == (18, 3)
