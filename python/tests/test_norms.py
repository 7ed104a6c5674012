"""The norms against PyTorch's own functions in fp64."""

import convstep
import pytest
import torch
import torch.nn.functional as F
from convstep._norm import norm_silu_as
from oracles import assert_close, error, normal

LAST = torch.channels_last_3d
LAYOUTS = {
    "NCDHW": lambda x: x,
    "channels-last": lambda x: x.contiguous(memory_format=LAST),
    "later frames": lambda x: torch.cat([x[:, :, :1], x], 2)[:, :, 1:],
    "cropped": lambda x: F.pad(x, (1, 2, 1, 0))[..., 1:, 1:-2],
    "cropped channels-last": lambda x: F.pad(x, (1, 2, 1, 0)).contiguous(memory_format=LAST)[..., 1:, 1:-2],
    "transposed": lambda x: x.mT.contiguous().mT,
}
each_type = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)


def wide(parameter, absent):
    return absent if parameter is None else parameter.cpu().double()[..., None, None, None]


def rms_norm(x, gamma, beta=None, epsilon=None, activation="silu"):
    x = x.cpu().double()
    if epsilon is None:
        normed = F.normalize(x, dim=1) * x.shape[1] ** 0.5
    else:
        normed = F.rms_norm(x.movedim(1, -1), x.shape[1:2], eps=epsilon).movedim(-1, 1)
    y = normed * wide(gamma, 1) + wide(beta, 0)
    return F.silu(y) if activation else y


def group_norm(
    x, groups, gamma=None, beta=None, epsilon=1e-5, per_frame=False, scale=None, shift=None, activation="silu"
):
    x = x.cpu().double()
    y = torch.cat(
        [F.group_norm(slab, groups, eps=epsilon) for slab in x.split(1 if per_frame else x.shape[2], 2)], 2
    )
    y = y * wide(gamma, 1) + wide(beta, 0)
    if scale is not None:
        y = y * F.interpolate(scale.cpu().double(), x.shape[2:]) + F.interpolate(
            shift.cpu().double(), x.shape[2:]
        )
    return F.silu(y) if activation else y


def assert_right_in_each_layout(op, oracle, x, *arguments, **options):
    want = oracle(x, *arguments, **options)
    for name, lay_out in LAYOUTS.items():
        laid_out = {
            key: lay_out(each) if key in ("scale", "shift") else each for key, each in options.items()
        }
        y = op(lay_out(x), *arguments, **laid_out)
        assert y.dtype == x.dtype
        assert y.is_contiguous(memory_format=LAST if "channels-last" in name else torch.contiguous_format)
        assert_close(y, want)


@each_type
@pytest.mark.parametrize("channels", [21, 128, 1024, 2048])
def test_norm_silu(device, dtype, channels):
    kind = {"device": device, "dtype": dtype}
    x, gamma, beta = (
        normal(2, channels, 2, 3, 7, **kind),
        normal(2, channels, **kind),
        normal(2, channels, **kind),
    )
    for parameters, options in [
        ((gamma[0],), {}),
        ((gamma[0].float(), beta[1]), {"activation": None}),
        ((None,), {"epsilon": 0.5}),
        ((gamma, beta), {"epsilon": 1e-8}),
        ((gamma.float(), beta.float()), {"epsilon": 0}),
        ((None, beta.T.contiguous().T), {}),
    ]:
        assert_right_in_each_layout(convstep.norm_silu, rms_norm, x, *parameters, **options)


@each_type
@pytest.mark.parametrize(("channels", "groups"), [(15, 5), (24, 1), (128, 32), (384, 32), (768, 32)])
def test_group_norm_silu(device, dtype, channels, groups):
    kind = {"device": device, "dtype": dtype}
    x = normal(2, channels, 3, 3, 9, **kind) + normal(2, channels, 3, 1, 1, **kind)
    gamma, beta = normal(2, channels, **kind), normal(2, channels, **kind)

    def modulation(*size):
        return {name: normal(2, channels, *size, **kind) for name in ("scale", "shift")}

    for parameters, options in [
        ((), {"epsilon": 0.5, "activation": None}),
        ((gamma[0], beta[0].float()), {}),
        ((gamma, beta), {"per_frame": True}),
        ((gamma[0], beta[0]), modulation(3, 3, 9)),
        ((gamma[0],), modulation(3, 1, 3)),
        ((None, beta), {"per_frame": True, **modulation(1, 3, 1)}),
    ]:
        assert_right_in_each_layout(convstep.group_norm_silu, group_norm, x, groups, *parameters, **options)


def test_fp16_from_fp32_is_the_fp32_result_rounded(device):
    x, gamma = torch.randn(1, 96, 2, 5, 7, device=device), torch.randn(96, device=device)
    for lay_out in LAYOUTS.values():
        assert torch.equal(
            norm_silu_as(torch.float16, lay_out(x), gamma), convstep.norm_silu(lay_out(x), gamma).half()
        )
    with pytest.raises(TypeError, match="y is bf16"):
        norm_silu_as(torch.bfloat16, x, gamma)


def test_a_cuda_graph_replays_group_norm_on_new_data(cuda):
    x = normal(1, 128, 2, 30, 45, device=cuda).contiguous(memory_format=LAST)
    convstep.group_norm_silu(x, 32)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = convstep.group_norm_silu(convstep.group_norm_silu(x, 32), 8)
    x.copy_(normal(*x.shape) + 3)
    graph.replay()
    assert torch.equal(y, convstep.group_norm_silu(convstep.group_norm_silu(x, 32), 8))


def test_scale_and_shift_need_not_lie_as_x_does(device):
    x, scale, shift = (normal(1, 32, 2, side, side, device=device) for side in (12, 3, 3))
    for layout in (torch.contiguous_format, LAST):
        options = {"scale": scale, "shift": shift.contiguous(memory_format=LAST)}
        y = convstep.group_norm_silu(x.contiguous(memory_format=layout), 4, **options)
        assert_close(y, group_norm(x, 4, **options))


@pytest.mark.parametrize("size", [1e-15, 1e15])
def test_fp32_keeps_its_range(device, size):
    x = normal(1, 96, 2, 5, 7, device=device, dtype=torch.float32, scale=size)
    for epsilon in (None, 0.0, 1e-8):
        assert_right_in_each_layout(convstep.norm_silu, rms_norm, x, None, epsilon=epsilon)
        assert_right_in_each_layout(convstep.group_norm_silu, group_norm, x, 8, epsilon=epsilon or 0.0)


@pytest.mark.parametrize(("mean", "first_pixel"), [(1e3, 1e3), (-1e6, -1e6), (0, 1e4), (1e3, 0)])
def test_group_norm_is_accurate_far_from_zero_and_beside_an_outlier(device, mean, first_pixel):
    x = normal(1, 16, 2, 61, 101, device=device, dtype=torch.float32) + mean
    x[:, :, 0, 0, 0] = first_pixel
    want = group_norm(x.double() - mean, 4, activation=None)
    for lay_out in LAYOUTS.values():
        assert error(convstep.group_norm_silu(lay_out(x), 4, activation=None), want) < 1e-6


def test_a_constant_group_gives_beta_and_a_nan_spoils_its_own_group_alone(device):
    x, beta = torch.full((1, 16, 2, 9, 31), 12345.678, device=device), torch.randn(16, device=device)
    x[0, 5, 1, 8, 30] = torch.nan
    want = beta.view(1, 16, 1, 1, 1).expand_as(x).clone()
    want[0, 4:8, 1] = torch.nan
    for lay_out in LAYOUTS.values():
        y = convstep.group_norm_silu(lay_out(x), 4, None, beta, per_frame=True, activation=None)
        torch.testing.assert_close(y, want, rtol=0, atol=1e-6, equal_nan=True)


def test_empty_clips(device):
    for shape in [(0, 8, 2, 4, 4), (1, 8, 0, 4, 4), (1, 8, 2, 0, 4)]:
        x = normal(*shape, device=device)
        assert convstep.norm_silu(x, None).shape == shape
        assert convstep.group_norm_silu(x, 2, scale=x, shift=x, per_frame=True).shape == shape


def test_bad_arguments_name_the_cause():
    x = normal(2, 8, 3, 4, 6)
    for kind, message, options in [
        (ValueError, "groups is 3, expected a divisor of x's 8 channels", {"groups": 3}),
        (ValueError, "groups is 0", {"groups": 0}),
        (TypeError, "groups is a float", {"groups": 2.0}),
        (ValueError, "epsilon is -1", {"epsilon": -1}),
        (ValueError, "epsilon is nan", {"epsilon": float("nan")}),
        (TypeError, "epsilon is a NoneType", {"epsilon": None}),
        (ValueError, "per_frame is 'no'", {"per_frame": "no"}),
        (ValueError, r"gamma has shape \(4\), expected \(C\)", {"gamma": normal(4)}),
        (ValueError, r"beta has shape \(3, 8\), expected \(B, C\)", {"beta": normal(3, 8)}),
        (TypeError, "beta is fp16", {"beta": normal(8).half()}),
        (ValueError, "shift is given without scale", {"shift": x}),
        (TypeError, "scale is fp32", {"scale": x.float(), "shift": x}),
        (ValueError, "T or 1", {"scale": x[:, :, :2], "shift": x[:, :, :2]}),
        (
            ValueError,
            "frames of 4 x 4, expected sides that divide",
            {"scale": x[..., :4], "shift": x[..., :4]},
        ),
        (ValueError, "expected that of scale", {"scale": x, "shift": x[..., :3]}),
    ]:
        with pytest.raises(kind, match=message):
            convstep.group_norm_silu(x, **{"groups": 2, **options})
    with pytest.raises(TypeError, match="epsilon is a str"):
        convstep.norm_silu(x, None, epsilon="1e-6")


def test_cross_check_catches_a_plain_sum_of_squares_and_passes_pytorch(device):
    def naive(x, groups):
        grouped = x.reshape(len(x), groups, -1)
        mean = grouped.mean(2, keepdim=True)
        variance = grouped.square().mean(2, keepdim=True) - mean**2
        return F.silu((grouped - mean) * (variance + 1e-5).rsqrt()).view_as(x)

    x = normal(1, 32, 2, 9, 11, device=device, dtype=torch.float32)
    stock = {"stock": lambda x, groups: F.silu(F.group_norm(x, groups))}
    assert convstep.cross_check(convstep.group_norm_silu, x, 8, candidates=stock)
    report = convstep.cross_check(convstep.group_norm_silu, x + 100, 8, candidates={"naive": naive})
    assert [row.kernel for row in report.results if row.ok is False] == ["naive"], report


def test_options_survive_compiling_and_export(device):
    class Norms(torch.nn.Module):
        def forward(self, x, gamma, scale):
            x = convstep.norm_silu(x, None, gamma, epsilon=0.5)
            return convstep.group_norm_silu(
                x, 2, gamma, epsilon=0.25, per_frame=True, scale=scale, shift=scale
            )

    inputs = tuple(normal(*shape, device=device) for shape in [(2, 8, 3, 4, 6), (2, 8), (2, 8, 1, 2, 3)])
    want = Norms()(*inputs)
    assert torch.equal(torch.export.export(Norms(), inputs).module()(*inputs), want)
    assert torch.equal(
        torch.compile(Norms(), backend="aot_eager", fullgraph=True, dynamic=True)(*inputs), want
    )
