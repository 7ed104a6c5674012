"""Healthy implementations of conv3d in PyTorch that round as kernels do which this machine may lack."""

import oracles
import torch
import torch.nn.functional as F


def port_of(convolve):
    """Makes a whole step of a function that convolves a padded stream in float64."""

    def step(x, cache, weight, bias=None, *, history="zeros", padding="zeros", residual=None, math="exact"):
        stream = oracles.stream_of(x, cache, weight, history)
        y = convolve(oracles.pad(stream.double(), padding), weight.double()).float()
        y = y if bias is None else y + bias.float().view(-1, 1, 1, 1)
        y = y if residual is None else y + residual
        return y.to(x.dtype), stream[:, :, -2:]

    return step


exact = port_of(F.conv3d)


def bf16(values):
    return values.bfloat16().double()


def fp16(values, *dims):
    """After scaling by a power of two over `dims`, as a kernel must to stay in range."""
    scale = 2.0 ** (torch.frexp(values.abs().amax(dims, keepdim=True)).exponent - 14).double()
    return (values / scale).half().double() * scale


def truncated(values, exponent):
    unit = 2.0 ** exponent.double()
    return (values / unit).trunc() * unit


@port_of
def tensor_cores(stream, weight):
    """16 products at a time, each cut off two bits below fp32's precision, and then their sum cut to fp32."""
    stream, weight = (each * (each.abs() >= 2.0**-126) for each in (stream, weight))  # as AMX flushes them
    windows = stream.unfold(2, weight.shape[2], 1).unfold(3, 3, 1).unfold(4, 3, 1).flatten(5)
    total = torch.zeros(len(stream), len(weight), 1, *windows.shape[2:5], dtype=torch.float64)
    for inputs, filters in zip(windows.split(16, 1), weight.flatten(2).split(16, 1), strict=True):
        for tap in range(filters.shape[2]):
            terms = torch.cat([total, inputs[:, None, ..., tap] * filters[:, :, tap, None, None, None]], 2)
            largest = torch.frexp(terms.abs().amax(2, keepdim=True)).exponent
            total = truncated(terms, largest - 26).sum(2, keepdim=True)
            total = truncated(total, torch.frexp(total).exponent - 24)
    return total[:, :, 0]


@port_of
def winograd_in_time(stream, weight):
    """F(2,3) over pairs of frames, with bf16 sums of frames and of filters, and one bf16 intermediate."""
    if weight.shape[2] == 1:
        return F.conv3d(stream, weight)
    g0, g1, g2 = weight.unbind(2)
    frames = []
    for first in range(0, stream.shape[2] - 3, 2):
        d0, d1, d2, d3 = stream[:, :, first : first + 4].unbind(2)
        m1 = F.conv2d(bf16(d1 + d2), bf16((g0 + g1 + g2) / 2))
        m2 = F.conv2d(bf16(d2 - d1), bf16((g0 - g1 + g2) / 2))
        frames += [m1 + m2 + F.conv2d(bf16(d0 - d2), g0), bf16(m1 - m2) + F.conv2d(bf16(d3 - d1), g2)]
    if stream.shape[2] % 2:
        frames.append(F.conv3d(stream[:, :, -3:], weight)[:, :, 0])
    return torch.stack(frames, 2)


def transforms(points):
    """Toom-Cook's matrices for 3 taps, at these points and infinity: of outputs, filters and inputs."""

    def powers(count):
        rows = [[point**power for power in range(count)] for point in points]
        return torch.tensor([*rows, [0] * (count - 1) + [1]], dtype=torch.float64)

    inputs = powers(len(points) + 1).inverse().T
    scale = inputs.abs().amax(1, keepdim=True)
    return powers(len(points) - 1).T, powers(3) * scale, inputs / scale


def winograd_in_space(points, round_inputs, round_filters, round_products):
    to_outputs, of_filters, of_inputs = transforms(points)
    side = len(to_outputs)

    def convolve(stream, weight):
        height, width = stream.shape[3] - 2, stream.shape[4] - 2
        whole = F.pad(stream, (0, -width % side, 0, -height % side))
        tiles = whole.unfold(3, side + 2, side).unfold(4, side + 2, side)
        inputs = round_inputs(of_inputs @ tiles @ of_inputs.T).unfold(2, weight.shape[2], 1)
        filters = round_filters(of_filters @ weight @ of_filters.T)
        products = round_products(torch.einsum("bithwpqk,oikpq->bothwpq", inputs, filters))
        y = (to_outputs @ products @ to_outputs.T).permute(0, 1, 2, 3, 5, 4, 6).flatten(5).flatten(3, 4)
        return y[..., :height, :width]

    return port_of(convolve)


winograd_2x2 = winograd_in_space([0, 1, -1], bf16, bf16, lambda products: products)
winograd_4x4 = winograd_in_space(
    [0, 2 / 3, -2 / 3, 3 / 2, -3 / 2],
    lambda inputs: fp16(inputs, 1, 5, 6),
    lambda filters: fp16(filters, 1, 2, 3, 4),
    lambda products: fp16(products, 5, 6),
)

EXACT = {"float64": exact, "tensor cores": tensor_cores}
FAST = {"F(2,3) in time": winograd_in_time, "F(2x2,3x3)": winograd_2x2, "F(4x4,3x3)": winograd_4x4}
