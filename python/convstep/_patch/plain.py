"""The plain tier: any nn.Conv3d with a 3 x 3 x 3 filter of stride 1, served at `_conv_forward`.

That method gets the input and the weight that the stock code made, after all its padding, casting, offloading
and LoRA. So this tier knows no model. It returns what F.conv3d would, in the same layout.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.modules.utils import _triple

from .._runtime import is_traced, needs_gradient
from . import comfy_ops, operands, steps
from .guard import is_original
from .report import warn_once
from .subclass import is_override, stock_class

WHAT = "a 3x3x3 convolution of stride 1"
_ONES = (1, 1, 1)
_NAMED_PADDINGS = {"valid": (0, 0, 0), "same": _ONES}
_OVERRIDDEN = "it has a _conv_forward of its own"


def fits(module: nn.Module) -> bool:
    return isinstance(module, nn.Conv3d) and (module.kernel_size, module.stride) == ((3, 3, 3), _ONES)


def _zero_padding(conv: nn.Conv3d) -> tuple[int, ...]:
    padding = conv.padding
    return _NAMED_PADDINGS.get(padding, ()) if isinstance(padding, str) else _triple(padding)


def _settings_refusal(conv: nn.Conv3d) -> str | None:
    if conv.stride != _ONES or conv.dilation != _ONES or conv.groups != 1:
        return "it is strided, dilated or grouped"
    if conv.padding_mode == "zeros" and not _is_foldable(_zero_padding(conv)):
        return "its padding is wider than 1"
    return None


def _is_foldable(padding: tuple[int, ...]) -> bool:
    """Whether a step can do this padding itself."""
    return len(padding) == 3 and min(padding) >= 0 and max(padding) <= 1


def _reaches_conv_forward(kind: type[Any]) -> bool:
    """Some subclasses call F.conv3d themselves. This tells them by the names that their methods use."""
    for base in kind.__mro__[: kind.__mro__.index(nn.Conv3d)]:
        methods = [getattr(each, "__wrapped__", each) for each in vars(base).values()]
        names = {name for each in methods if hasattr(each, "__code__") for name in each.__code__.co_names}
        if "_conv_forward" in names:
            return True
        if "forward" in vars(base) and "forward" not in names:  # it never calls super().forward
            return False
    return True


def _is_known(method: Callable[..., Any], conv: nn.Conv3d) -> bool:
    """Whether this `_conv_forward` is PyTorch's, or ComfyUI's, which only adds `autopad`."""
    return is_original(method, nn.Conv3d) or comfy_ops.is_own_method(method, conv)


def why_left(conv: nn.Conv3d) -> str | None:
    """For the report: why this module cannot be served as it stands."""
    kind = stock_class(conv)
    if not fits(conv):
        return f"not {WHAT}"
    if isinstance(conv, LazyModuleMixin):
        return "it is lazy, and changes its class when it first runs; patch it after that"
    is_inherited = is_override(kind._conv_forward) or _is_known(kind._conv_forward, conv)
    if "_conv_forward" in vars(conv) or not is_inherited:
        return _OVERRIDDEN
    if not _reaches_conv_forward(kind):
        return "its forward convolves by itself, without _conv_forward"
    return _settings_refusal(conv)


def _call_refusal(conv: nn.Conv3d, x: Tensor, weight: Tensor, bias: Tensor | None) -> str | None:
    if needs_gradient(x, weight, bias):
        return operands.NEEDS_GRADIENTS
    if not operands.is_ordinary(weight) or not (bias is None or operands.is_ordinary(bias)):
        return f"its weight is a {type(weight).__name__}, or its bias no ordinary tensor"
    reason = operands.input_refusal(x) or operands.type_refusal(x, weight.dtype) or _settings_refusal(conv)
    if reason is not None:
        return reason
    if x.dim() not in (4, 5) or weight.shape[1:] != (x.shape[-4], 3, 3, 3) or weight.device != x.device:
        return "its weight is no 3x3x3 filter for its input's channels and device"
    if bias is not None and bias.dtype != weight.dtype and operands.autocast_type(x) is None:
        return "its bias and its weight differ in type"
    return None


def _padded(conv: nn.Conv3d, x: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    """The input, and how far a step must still pad it in time, rows and columns."""
    mode = conv.padding_mode
    if mode == "zeros":
        return x, _zero_padding(conv)
    sides = conv._reversed_padding_repeated_twice  # stock reads this in the other modes, never `padding`
    before, after = (sides[4], sides[2], sides[0]), (sides[5], sides[3], sides[1])
    # A step cannot wrap around, or reflect in time.
    can_pad = mode == "replicate" or (mode == "reflect" and not before[0] and min(x.shape[3:]) > 1)
    if can_pad and before == after and _is_foldable(before):
        return x, before
    return nn.functional.pad(x, sides, mode=mode), (0, 0, 0)


def _stock_layout(x: Tensor, weight: Tensor, padding_mode: str) -> torch.memory_format:
    # In the other modes stock pads by F.pad, which on CUDA returns NCDHW.
    stays_last = operands.is_channels_last(x) and (padding_mode == "zeros" or x.is_cpu)
    if not (stays_last or operands.is_channels_last(weight)):
        return torch.contiguous_format
    if x.is_cuda or is_traced(x, weight):
        return torch.channels_last_3d
    # On the CPU only oneDNN keeps that layout, and PyTorch chooses it by the size, the type and the machine.
    native: Any = torch._C
    backend = native._select_conv_backend(x, weight, None, _ONES, _ONES, _ONES, False, (0, 0, 0), 1)
    return torch.channels_last_3d if backend == native._ConvBackend.Mkldnn else torch.contiguous_format


def _convolve(
    conv: Any, x: Tensor, weight: Tensor, bias: Tensor | None, fills_history: bool
) -> Tensor | None:
    """None if the input is smaller than the filter, which is for PyTorch to complain of.

    With `fills_history`, zeros come before an input of fewer than three frames.
    """
    x, weight, bias = operands.autocast(x, weight, bias)
    is_short, given_frames = fills_history and x.shape[2] < 3, x.shape[2]
    x, (in_time, in_rows, in_columns) = _padded(conv, x)
    batch, _, frames, height, width = x.shape
    if is_short:
        if in_time or frames != given_frames:  # ComfyUI pads the ends for its shortened filter; no step can
            return None
        frames = 3
    size = (frames + 2 * in_time - 2, height + 2 * in_rows - 2, width + 2 * in_columns - 2)
    if min(size) < 1:
        return None
    mode, math = conv.padding_mode, conv._convstep.math
    layout = _stock_layout(x, weight, mode)
    y = torch.empty((batch, weight.shape[0], *size), dtype=x.dtype, device=x.device, memory_format=layout)
    padding = (mode if in_rows else "none", mode if in_columns else "none")
    if in_time:
        steps.centred(y, x, steps.Filter(weight, bias, mode, padding, math))
    else:  # the first frames have no output of their own, so they are the step's cache
        cut = x.shape[2] - size[0]
        steps.causal(y, x[:, :, cut:], x[:, :, :cut], steps.Filter(weight, bias, "zeros", padding, math))
    return y


def conv_forward(conv: Any, stock: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    call = (*arguments, *(keywords[name] for name in ("input", "weight", "bias") if name in keywords))
    reason: str | None
    has_autopad = "autopad" in keywords and not is_original(stock, nn.Conv3d)
    autopad = keywords["autopad"] if has_autopad else None
    if not _is_known(stock, conv):
        reason = _OVERRIDDEN
    elif (
        len(call) != 3
        or len(arguments) + len(keywords) != 3 + has_autopad
        or autopad not in (None, "causal_zero")
    ):
        reason = "_conv_forward got arguments that convstep does not know"
    elif (reason := _call_refusal(conv, *call)) is None:
        x, weight, bias = call
        is_batched = x.dim() == 5
        y = _convolve(conv, x if is_batched else x.unsqueeze(0), weight, bias, autopad is not None)
        if y is not None:
            return y if is_batched else y.squeeze(0)
    if reason is not None:
        warn_once(conv._convstep.id, reason)
    return stock(conv, *arguments, **keywords)
