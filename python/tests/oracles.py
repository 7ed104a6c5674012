"""The operations in PyTorch's own fp32 convolutions, and data for them."""

import torch
import torch.nn.functional as F
from convstep import _native


def normal(*shape, device="cpu", scale=1.0, dtype=torch.bfloat16):
    return (torch.randn(shape) * scale).to(device, dtype)


def indices(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def error(got, want):
    return float((got.float().cpu() - want.cpu()).norm() / want.norm())


def assert_close(got, want, math="exact"):
    """Within the library's own gate for the type of `got`. The rounding of few values averages out less."""
    gate = _native.gate(got, math.lower() == "fast") * (2 if got.numel() < 4096 else 1)
    assert error(got, want) <= gate, f"{got.dtype}: an error of {error(got, want):.2e}, above {gate:.2e}"


def conv3d_data(device, shape=(2, 16, 24, 2, 9, 16), cached=2, dtype=torch.bfloat16):
    batch, cin, cout, frames, height, width = shape
    kind = {"device": device, "dtype": dtype}
    return (
        normal(batch, cin, frames, height, width, **kind),
        normal(batch, cin, cached, height, width, **kind) if cached else None,
        normal(cout, cin, 3, 3, 3, scale=(27 * cin) ** -0.5, **kind),
        normal(cout, scale=0.1, **kind),
    )


def pad(frames, padding):
    rows, columns = (padding, padding) if isinstance(padding, str) else padding
    for mode, sides in ((rows, (0, 0, 1, 1, 0, 0)), (columns, (1, 1, 0, 0, 0, 0))):
        frames = frames if mode == "none" else F.pad(frames, sides, "constant" if mode == "zeros" else mode)
    return frames


def stream_of(x, cache, weight, history):
    stream = x if cache is None else torch.cat([cache, x], 2)
    fill = stream[:, :, :1] if history == "replicate" else torch.zeros_like(stream[:, :, :1])
    return torch.cat([fill] * (x.shape[2] + weight.shape[2] - 1 - stream.shape[2]) + [stream], 2)


def conv3d(x, cache, weight, bias, history="zeros", padding="zeros", residual=None):
    stream = stream_of(x, cache, weight, history)
    y = F.conv3d(pad(stream.float(), padding), weight.float(), bias.float())
    return y if residual is None else y + residual, stream[:, :, -2:]


def conv1d_data(device, rows=5, channels=72):
    return (
        normal(rows, channels, device=device),
        normal(rows, channels, 3, device=device),
        normal(channels, 4, device=device, scale=0.5),
        normal(channels, device=device, scale=0.1),
    )


def conv1d(window, weight, bias, silu=True):
    """`window` is (..., D, history and tokens)."""
    y = F.conv1d(
        window.float(), weight.float()[:, None], None if bias is None else bias.float(), groups=len(weight)
    )
    return F.silu(y) if silu else y
