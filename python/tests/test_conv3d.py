import itertools
import pickle

import convstep
import oracles
import pytest
import torch
from convstep import causal_conv3d_cache_step as step
from oracles import assert_close, conv3d_data, normal

LAST = torch.channels_last_3d


@pytest.mark.parametrize(
    "shape", [(1, 32, 32, 3, 16, 16), (1, 48, 32, 1, 24, 20), (2, 16, 24, 2, 17, 23), (1, 64, 64, 5, 32, 32)]
)
@pytest.mark.parametrize("math", ["exact", "Fast"])
def test_matches_pytorch(device, shape, math):
    data = conv3d_data(device, shape)
    (y, cache), want = step(*data, math=math), oracles.conv3d(*data)
    assert_close(y, want[0], math)
    assert torch.equal(cache, want[1])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_options(device, dtype):
    fills = ["zeros", "replicate"]
    for cached, frames, history, padding in itertools.product([0, 1, 2], [1, 3], fills, fills):
        x, cache, weight, bias = conv3d_data(device, (2, 16, 24, frames, 7, 13), cached, dtype)
        options = {
            "history": history,
            "padding": padding,
            "residual": normal(2, 24, frames, 7, 13, device=device, dtype=dtype),
        }
        y, cache_out = step(x, cache, weight, bias.float(), **options)
        want = oracles.conv3d(x, cache, weight, bias, **options)
        assert_close(y, want[0])
        assert torch.equal(cache_out, want[1])
    assert step(x, cache, weight, return_cache=False)[1] is None


@pytest.mark.parametrize("layout", [torch.contiguous_format, LAST])
@pytest.mark.parametrize("x_type", [torch.float32, torch.float16])
def test_an_fp32_weight_gives_an_fp32_y(device, x_type, layout):
    x, cache, weight, bias = conv3d_data(device, (2, 24, 40, 3, 9, 21), dtype=torch.float32)
    x, cache = (each.to(x_type, memory_format=layout) for each in (x, cache))
    residual = normal(2, 40, 3, 9, 21, device=device, scale=0.1, dtype=torch.float32)
    y, cache_out = step(x, cache, weight, bias, residual=residual)
    want = oracles.conv3d(x.cpu(), cache.cpu(), weight.cpu(), bias.cpu(), residual=residual.cpu())[0]
    assert y.dtype == torch.float32
    assert oracles.error(y, want) <= (5e-4 if y.is_cuda else 1e-5)
    assert torch.equal(cache_out, x[:, :, 1:])
    assert convstep.cross_check(step, x, cache, weight, bias, residual=residual)
    if x_type == torch.float32:
        assert torch.equal(step(x, cache, convstep.pack_weight(weight), bias, residual=residual)[0], y)
    else:
        with pytest.raises(TypeError, match="packed_weight is fp32, expected fp16"):
            step(x, cache, convstep.pack_weight(weight), bias)


@pytest.mark.parametrize("layout", [torch.contiguous_format, LAST])
def test_every_padding_of_each_axis(device, layout):
    x, cache, weight, bias = conv3d_data(device, (1, 16, 24, 2, 19, 40))
    x, cache = x.contiguous(memory_format=layout), cache.contiguous(memory_format=layout)
    modes = ["zeros", "replicate", "reflect", "none"]
    for padding in [*modes, *itertools.product(modes, modes)]:
        y, cache_out = step(x, cache, weight, bias, padding=padding)
        assert_close(y, oracles.conv3d(x, cache, weight, bias, padding=padding)[0])
        assert torch.equal(cache_out, x)
        padded = [oracles.pad(each, padding) for each in (x, cache)]
        assert torch.equal(step(*padded, weight, bias, padding="None")[0], y)


def test_one_time_tap_convolves_each_frame_alone(device):
    x, cache, weight, bias = conv3d_data(device)
    last_tap = weight[:, :, 2:]
    for each in (last_tap, convstep.pack_weight(last_tap)):
        y, cache_out = step(x, None, each, bias)
        assert_close(y, oracles.conv3d(x, None, last_tap, bias)[0])
        assert torch.equal(y[:, :, :1], step(x[:, :, :1], None, weight, bias)[0])
        assert cache_out is None
        with pytest.raises(ValueError, match="cache is given, but"):
            step(x, cache, each, bias)


def test_outputs_follow_the_layout_of_x_and_own_their_memory(device):
    x, cache, weight, bias = conv3d_data(device, (2, 16, 24, 4, 9, 16))
    dense = step(x[:, :, 1:], cache, weight, bias)
    last = step(x.contiguous(memory_format=LAST)[:, :, 1:], cache, weight, bias)
    frames_first = step(x.transpose(1, 2).contiguous().transpose(1, 2)[:, :, 1:], cache, weight, bias)
    x.zero_()
    for a, b, c in zip(dense, last, frames_first, strict=True):
        assert torch.equal(a, b)
        assert torch.equal(a, c)
        assert (a.is_contiguous(), b.is_contiguous(memory_format=LAST), c.is_contiguous()) == (True,) * 3
        assert a.untyped_storage().nbytes() == a.nbytes
    assert dense[1].any()


def test_packed_weights_are_a_snapshot_and_plain_ones_are_not(device):
    x, cache, weight, bias = conv3d_data(device)
    packed, before = convstep.pack_weight(weight, math="fast"), step(x, cache, weight, bias)[0]
    weight.data.mul_(2)
    assert torch.equal(step(x, cache, packed, bias)[0], before)
    assert_close(step(x, cache, weight, bias)[0], oracles.conv3d(x, cache, weight, bias)[0])
    with pytest.raises(TypeError, match="cannot be copied or saved"):
        pickle.dumps(packed)


def test_an_empty_batch(device):
    y, cache = step(*conv3d_data(device, (0, 16, 24, 1, 4, 4)))
    assert (y.shape, cache.shape) == ((0, 24, 1, 4, 4), (0, 16, 2, 4, 4))


@pytest.mark.parametrize(
    ("name", "spoil", "kind", "message"),
    [
        ("x", lambda x: x.float(), TypeError, "weight is bf16, expected fp32"),
        ("x", lambda x: x.double(), TypeError, "x is torch.float64"),
        ("x", lambda x: x[0], ValueError, "x has shape"),
        ("x", lambda x: x.tolist(), TypeError, "x is a list"),
        ("cache", lambda c: c.half(), TypeError, "cache is fp16, expected bf16"),
        ("cache", lambda c: torch.cat([c, c[:, :, :1]], 2), ValueError, "cache has 3 frames"),
        ("weight", lambda w: w[:, :8], ValueError, "weight has shape"),
        ("weight", lambda w: None, TypeError, "weight is a NoneType"),
        ("bias", lambda b: b.to("meta"), ValueError, "bias.* meta"),
        ("bias", lambda b: b[0], ValueError, "bias has 0 dimensions"),
        ("bias", lambda b: 0.5, TypeError, "bias is a float"),
        ("padding", lambda _: "circular", ValueError, "padding is 'circular'"),
        ("padding", lambda _: ("none", 1), ValueError, r"padding\[1\] is 1"),
        ("padding", lambda _: ("none",) * 3, ValueError, "expected one mode, or two"),
        ("history", lambda _: "reflect", ValueError, "history is 'reflect'"),
    ],
)
def test_bad_input_names_its_cause(device, name, spoil, kind, message):
    arguments = dict(zip(["x", "cache", "weight", "bias"], conv3d_data(device), strict=True))
    with pytest.raises(kind, match=message):
        step(**arguments | {name: spoil(arguments.get(name))})


def test_mixed_devices_are_refused(cuda):
    x, cache, weight, bias = conv3d_data(cuda)
    for elsewhere in (weight.cpu(), convstep.pack_weight(weight.cpu())):
        with pytest.raises(ValueError, match="weight is on cpu"):
            step(x, cache, elsewhere, bias)
