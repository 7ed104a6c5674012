"""The conv3d cache step."""

import hashlib
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple, NoReturn, overload

import torch
from torch import Tensor

from . import _native
from ._rehearsal import rehearsal
from ._runtime import (
    choose,
    empty_clip_like,
    expect_tensor,
    forced,
    is_recorded,
    is_traced,
    is_unrounded,
    launch,
    place,
    workspace_on,
)

HISTORIES: dict[object, int] = {"zeros": 0, "replicate": 1}
PADDINGS = HISTORIES | {"reflect": 2, "none": 3}
MATH: dict[object, int] = {"exact": 0, "fast": 1}


class _Format(NamedTuple):
    """How the library laid a weight out. It holds no address, so it serves any copy of the packed bytes."""

    record: bytes
    out_channels: int
    size: int


# A registered op takes no objects, so it is given a format's name. Weights of one shape share theirs. A
# record points into this process's code, so a name that an exported program brings along is not found.
_formats: dict[str, _Format] = {}


@dataclass(frozen=True, eq=False, repr=False)
class PackedWeight:
    """A snapshot of a conv3d weight, laid out for its device's kernels. Made by `pack_weight`."""

    _buffer: Tensor
    _format: str
    _time_taps: int

    def __reduce__(self) -> NoReturn:
        raise TypeError("a PackedWeight cannot be copied or saved: keep the weight, and pack it again")


def _aligned_bytes_on(device: torch.device, count: int) -> Tensor:
    memory = torch.empty(count + _native.alignment, dtype=torch.uint8, device=device)
    return memory[-memory.data_ptr() % _native.alignment :][:count]


def _packed_bytes(buffer: Tensor, size: int) -> Tensor:
    """A compiled graph may hand on a copy of the buffer, which on the CPU may be less aligned."""
    if buffer.shape != (size,) or buffer.dtype != torch.uint8:
        raise ValueError("weight was packed, and has since been cut or cast: pack it again")
    if not forced.get() and buffer.data_ptr() % _native.alignment:
        return _aligned_bytes_on(buffer.device, size).copy_(buffer)
    return buffer


def pack_weight(weight: Tensor, *, math: str = "exact", transform: bool = False) -> PackedWeight:
    """Packs a (Cout, Cin, 3 or 1, 3, 3) weight once, to save each step that work.

    Later changes to `weight` are not seen. Steps can use fast math only if it was asked for here too.
    Call it outside compiled code.

    On wide layers, fast math on CUDA also transforms the filters in each step. `transform=True` keeps those
    too, for four times the weight's size. It does nothing without fast math, or on the CPU.
    """
    expect_tensor("weight", weight, 5, "(Cout, Cin, 3 or 1, 3, 3)")
    if is_recorded():
        raise RuntimeError("pack_weight cannot be traced: pack the weight first, or pass the plain one")
    if _native.need_dispatcher(weight) and not weight.is_neg():
        raise TypeError(f"weight is a {type(weight).__name__}, expected an ordinary tensor to pack")
    buffer, record = _native.pack(
        *place(weight, "weight"),
        weight.detach().resolve_neg(),
        choose("math", math, MATH),
        bool(transform),
        partial(_aligned_bytes_on, weight.device),
    )
    name = hashlib.sha256(record).hexdigest()[:16]
    _formats[name] = _Format(record, weight.shape[0], len(buffer))
    return PackedWeight(buffer, name, weight.shape[2])


def _paddings(padding: object) -> tuple[int, int]:
    if not isinstance(padding, (tuple, list)):
        both = choose("padding", padding, PADDINGS)
        return both, both
    if len(padding) != 2:
        raise ValueError(f"padding is {padding!r}, expected one mode, or two as (rows, columns)")
    return choose("padding[0]", padding[0], PADDINGS), choose("padding[1]", padding[1], PADDINGS)


def _output_side(side: int, padding: int) -> int:
    """A side that is too short is the library's to refuse."""
    return side - 2 if padding == PADDINGS["none"] and side >= 2 else side


def _outputs(
    x: Tensor,
    y_type: torch.dtype,
    out_channels: int,
    row_padding: int,
    column_padding: int,
    return_cache: bool,
) -> tuple[Tensor, Tensor]:
    batch, channels, frames, height, width = x.shape
    shape = (
        batch,
        out_channels,
        frames,
        _output_side(height, row_padding),
        _output_side(width, column_padding),
    )
    y = empty_clip_like(x, shape, y_type)
    return y, empty_clip_like(x, (batch, channels, 2 if return_cache else 0, height, width), x.dtype)


def _step(
    x: Tensor,
    cache: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    packed_format: str | None,
    history: int,
    row_padding: int,
    column_padding: int,
    math: int,
    return_cache: bool,
) -> tuple[Tensor, Tensor]:
    """With a `packed_format`, `weight` is a packed buffer."""
    record, out_channels = None, weight.shape[0]
    if packed_format is not None:
        if packed_format not in _formats:
            raise ValueError("weight was packed by another process: pack it again")
        record, out_channels, size = _formats[packed_format]
        weight = _packed_bytes(weight, size)
    y_type = torch.float32 if weight.dtype == torch.float32 or is_unrounded() else x.dtype
    y, cache_out = _outputs(x, y_type, out_channels, row_padding, column_padding, return_cache)
    launch(
        _native.conv3d,
        x,
        cache,
        record,
        weight,
        bias,
        residual,
        y,
        cache_out if return_cache else None,
        history,
        row_padding,
        column_padding,
        math,
        workspace_on(x),
    )
    return y, cache_out


_op = torch.library.custom_op(
    "convstep::conv3d_cache_step", _step, mutates_args=(), tags=[torch.Tag.needs_fixed_stride_order]
)
_op.register_fake(rehearsal(_step))


@overload
def causal_conv3d_cache_step(
    x: Tensor,
    cache: Tensor | None,
    weight: Tensor | PackedWeight,
    bias: Tensor | None = ...,
    *,
    history: str = ...,
    padding: str | tuple[str, str] = ...,
    residual: Tensor | None = ...,
    return_cache: Literal[True] = ...,
    math: str = ...,
) -> tuple[Tensor, Tensor]: ...
@overload
def causal_conv3d_cache_step(
    x: Tensor,
    cache: Tensor | None,
    weight: Tensor | PackedWeight,
    bias: Tensor | None = ...,
    *,
    history: str = ...,
    padding: str | tuple[str, str] = ...,
    residual: Tensor | None = ...,
    return_cache: bool,
    math: str = ...,
) -> tuple[Tensor, Tensor | None]: ...
def causal_conv3d_cache_step(
    x: Tensor,
    cache: Tensor | None,
    weight: Tensor | PackedWeight,
    bias: Tensor | None = None,
    *,
    history: str = "zeros",
    padding: str | tuple[str, str] = "zeros",
    residual: Tensor | None = None,
    return_cache: bool = True,
    math: str = "exact",
) -> tuple[Tensor, Tensor | None]:
    """A causal 3 x 3 x 3 convolution of one chunk of a stream. Returns `y` and the next chunk's cache.

    Args:
        x: (B, Cin, Tc, H, W) in bfloat16, float16 or float32, with any strides. CUDA multiplies float32 as
            TF32, whatever PyTorch's settings.
        cache: the 0 to 2 frames before `x`, oldest first.
        weight: (Cout, Cin, 3 or 1, 3, 3), or the result of `pack_weight`. With one time tap each frame is
            convolved on its own: `cache` must be None, and so is the one returned. It has the type of `x`,
            or beside float16 may be float32 and unpacked. `y` and `residual` have the weight's type.
        bias: (Cout), in the weight's type or in float32.
        history: what stands in for missing frames: "zeros", or "replicate" for the oldest one given.
        padding: what lies outside the frame: "zeros", "replicate" or "reflect", as in `F.pad`. With "none",
            `x` and the caches include a border of one pixel, and `y` is two smaller. A tuple gives the modes
            for the rows and for the columns.
        residual: shaped like `y`, and added before its one rounding.
        return_cache: if false, no cache is written and None is returned for it.
        math: "exact" gives the same bits however the stream is cut; "fast" permits fewer multiplies.
    """
    step = _op if is_traced(x, cache, weight, bias, residual) else _step
    expect_tensor("x", x, 5, "(B, Cin, Tc, H, W)")
    if isinstance(weight, PackedWeight):
        values, packed_format, time_taps = weight._buffer, weight._format, weight._time_taps
    else:
        expect_tensor("weight", weight, 5, "(Cout, Cin, 3 or 1, 3, 3)")
        values, packed_format, time_taps = weight, None, weight.shape[2]
    return_cache = bool(return_cache and time_taps > 1)
    y, cache_out = step(
        x,
        cache,
        values,
        bias,
        residual,
        packed_format,
        choose("history", history, HISTORIES),
        *_paddings(padding),
        choose("math", math, MATH),
        return_cache,
    )
    return y, cache_out if return_cache else None
