"""ComfyUI's convolutions, whose `weight` attribute is not what they compute with.

Their forward checks for an interrupt, fetches, casts and LoRA-patches the weights, calls `_conv_forward`, and
releases them again. How it does so changes from version to version. So convstep calls that forward, and takes
over at `_conv_forward`.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from . import guard
from .descriptions import Conv
from .subclass import Patch

SOURCE = "comfy.ops"
_CAST = "forward_comfy_cast_weights"
_receiver: ContextVar[Callable[..., Tensor] | None] = ContextVar("convstep.receiver", default=None)


@dataclass
class _Operands:
    """Stands in for a convolution's module while its weights are cast."""

    weight: Tensor
    bias: Tensor | None
    _convstep: Patch


def base_of(module: nn.Module) -> Any:
    """ComfyUI's class that the module derives from, or None."""
    return next((kind for kind in type(module).__mro__ if _is_comfy_class(kind)), None)


def _is_comfy_class(kind: type[Any]) -> bool:
    return kind.__module__ == SOURCE and _CAST in vars(kind)


def is_own_method(function: Callable[..., Any], module: nn.Module) -> bool:
    base = base_of(module)
    return base is not None and guard.is_original(function, base)


def is_interrupt(error: BaseException) -> bool:
    return type(error).__name__ == "InterruptProcessingException"


def can_take_over(module: nn.Module) -> bool:
    """Whether `with_cast` computes what the module's forward would. A compiler cannot trace it."""
    if torch.compiler.is_compiling() or vars(module).keys() & {"forward", _CAST}:
        return False
    return is_own_method(getattr(type(module), _CAST, None), module)  # type: ignore[arg-type]


def with_cast(conv: Conv, x: Tensor, convolve: Callable[[Conv], Tensor]) -> Tensor:
    """Calls `convolve` with a description that has the weights as ComfyUI casts them for `x`."""
    module, results = conv.module, []

    def receive(_: Tensor, weight: Tensor, bias: Tensor | None, **__: None) -> Tensor:
        results.append(convolve(conv._replace(module=_Operands(weight, bias, module._convstep))))
        return results[0]

    token = _receiver.set(receive)
    try:
        y = base_of(module).forward(module, x)
    finally:
        _receiver.reset(token)
    if len(results) != 1 or results[0] is not y:
        raise RuntimeError("this ComfyUI convolves without _conv_forward, so convstep cannot serve its Wan")
    return results.pop()


def receiver() -> Callable[..., Tensor] | None:
    """What takes the place of `_conv_forward` within `with_cast`."""
    return None if torch.compiler.is_compiling() else _receiver.get()
