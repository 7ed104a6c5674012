"""Healthy kernels pass cross_check on data that is hard for them. CUDA's too, where there is a device."""

import random

import convstep
import ports
import pytest
import torch
import torch.nn.functional as F
from convstep import vllm
from oracles import indices


def ramp(shape, dim):
    return torch.arange(shape[dim]).view([-1 if i == dim % len(shape) else 1 for i in range(len(shape))])


def twins(shape, sign):
    """Channels in pairs that nearly agree, or nearly cancel."""
    values = torch.randn(shape).index_select(1, torch.arange(shape[1]) // 2) * sign ** ramp(shape, 1)
    return values + torch.randn(shape) / 100


ACTIVATIONS = {
    "normal": torch.randn,
    "after SiLU": lambda shape: F.silu(3 * torch.randn(shape)),
    "heavy tails": lambda shape: torch.randn(shape) * (2 * torch.randn(shape)).exp(),
    "sparse": lambda shape: torch.randn(shape) * (torch.rand(shape) < 0.01),
    "loud channels": lambda shape: torch.randn(shape) * (1 + 99 * (ramp(shape, 1) % 13 == 0)),
    "loud pixels": lambda shape: torch.randn(shape) * (1 + 299 * (torch.rand(shape)[:, :1] < 0.01)),
    "loud edge": lambda shape: torch.randn(shape) * (1 + 299 * (ramp(shape, -1) == 0)),
    "flashes": lambda shape: torch.randn(shape) * (1 + 299 * (ramp(shape, 2) % 4 == 1)),
    "offset": lambda shape: 20 + torch.randn(shape),
    "still": lambda shape: torch.randn(shape)[:, :, :1].expand(shape) + torch.randn(shape) / 100,
    "constant": lambda shape: torch.full(shape, 1 + float(torch.rand(()))),
    "twins": lambda shape: twins(shape, 1),
}
WEIGHTS = {
    "normal": torch.randn,
    "positive": torch.rand,
    "constant": lambda shape: torch.full(shape, 1 + float(torch.rand(()))),
    "one tap": lambda shape: torch.randn(shape) * (ramp(shape, -1) == shape[-1] - 1),
    "difference": lambda shape: torch.rand(shape)[..., :1] * (ramp(shape, -1) - (shape[-1] - 1) / 2),
    "halves": lambda shape: (1 + torch.rand(shape)) * (ramp(shape, 1) - (shape[1] - 1) / 2 + 0.1).sign(),
    "twins": lambda shape: twins(shape, -1),
}
# Down into the denormals, and for fp16 up to where y overflows.
SCALES = {
    torch.bfloat16: [1, 1, 1e20, 1e-20, 1e-38],
    torch.float16: [1, 1, 3e3, 1e-6],
    torch.float32: [1, 30, 1e15, 1e-15],
}


class Case:
    def __init__(self, seed, types):
        torch.manual_seed(seed)
        self.pick = random.Random(seed).choice
        self.dtype = self.pick(types)
        self.scale = self.pick(SCALES[self.dtype])
        self.kinds = self.pick(list(ACTIVATIONS)), self.pick(list(WEIGHTS))

    def activations(self, *shape):
        return (ACTIVATIONS[self.kinds[0]](shape) * self.scale).clamp(*self.range()).to(self.dtype)

    def range(self):
        return torch.finfo(self.dtype).min, torch.finfo(self.dtype).max

    def weights(self, *shape):
        return (WEIGHTS[self.kinds[1]](shape) / torch.Size(shape[1:]).numel() ** 0.5).to(self.dtype)

    def bias(self, channels):
        return self.pick([None, (torch.randn(channels) * self.scale / 10).to(self.dtype)])


def check_conv3d(seed, math, in_channels=(1, 3, 16, 40, 64)):
    case = Case(seed, [torch.bfloat16] if math == "fast" else [torch.bfloat16, torch.float16])
    pick = case.pick
    cin, cout, frames, time_taps = pick(in_channels), pick([1, 8, 24]), pick([1, 2, 3, 4]), pick([3, 3, 3, 1])
    cached = pick([0, 1, 2, 2]) if time_taps > 1 else 0
    stream = case.activations(1, cin, cached + frames, pick([3, 6, 11]), pick([5, 8, 16]))
    modes = ["zeros", "replicate", "reflect", "none"]
    options = {"history": pick(modes[:2]), "padding": (pick(modes), pick(modes)), "math": math}
    arguments = stream[:, :, cached:], stream[:, :, :cached] if cached else None
    arguments += case.weights(cout, cin, time_taps, 3, 3), case.bias(cout)
    if pick([False, False, True]):  # which leaves nothing but the rounding of itself
        options["residual"] = -ports.exact(*arguments, **options)[0].clamp(*case.range())
    candidates = ports.FAST if math == "fast" else ports.EXACT
    step = convstep.causal_conv3d_cache_step
    return case, convstep.cross_check(step, *arguments, candidates=candidates, **options)


def check_conv1d(seed):
    case = Case(seed, list(SCALES))
    rows, channels, taps, tokens = (
        case.pick([1, 9]),
        case.pick([3, 264]),
        case.pick([2, 3, 4]),
        case.pick([1, 3]),
    )
    state, x = case.activations(rows, channels, taps - 1 + tokens).split([taps - 1, tokens], 2)
    arguments = x.clone(), state.clone(), case.weights(channels, taps), case.bias(channels)
    op = case.pick([convstep.causal_conv1d_update, vllm.causal_conv1d_update])
    slots = indices([*range(rows)][::-1], "cpu")
    return case, convstep.cross_check(op, *arguments, case.pick([None, "silu"]), conv_state_indices=slots)


def check_norm(seed):
    case = Case(seed, list(SCALES))
    case.scale = min(case.scale, 1e10)  # the squares must fit fp32
    channels = case.pick([1, 24, 96, 1024])
    x, gamma = case.activations(1, channels, 2, 3, 5), torch.randn(channels).to(case.dtype)
    options = {"epsilon": case.pick([None, 1e-8]), "activation": case.pick([None, "silu"])}
    return case, convstep.cross_check(convstep.norm_silu, x, gamma, case.bias(channels), **options)


def check_group_norm(seed):
    case = Case(seed, list(SCALES))
    case.scale = min(case.scale, 1e10)
    groups, channels = case.pick([(1, 1), (3, 24), (32, 128)])
    layout = case.pick([torch.contiguous_format, torch.channels_last_3d])
    x = case.activations(1, channels, 2, 6, case.pick([5, 70])).contiguous(memory_format=layout)
    gamma, scale = torch.randn(channels).to(case.dtype), torch.randn(1, channels, 2, 3, 5).to(case.dtype)
    options = case.pick([{}, {"per_frame": True}, {"activation": None}, {"scale": scale, "shift": -scale}])
    return case, convstep.cross_check(
        convstep.group_norm_silu, x, groups, gamma, case.bias(channels), **options
    )


@pytest.mark.parametrize(
    ("check", "count"),
    [
        pytest.param(lambda seed: check_conv3d(seed, "exact"), 50, id="conv3d"),
        pytest.param(lambda seed: check_conv3d(seed, "fast"), 90, id="fast math"),
        pytest.param(check_conv1d, 40, id="conv1d"),
        pytest.param(check_norm, 20, id="norm_silu"),
        pytest.param(check_group_norm, 30, id="group_norm_silu"),
    ],
)
def test_healthy_cases(check, count):
    for seed in range(count):
        case, report = check(seed)
        assert report, f"seed {seed}, {case.kinds} at {case.scale:g} in {case.dtype}\n{report}"
