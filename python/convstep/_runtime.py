"""Where a call runs: its context and stream, and whether it may skip PyTorch's dispatcher."""

import functools
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from . import _native

CUDA, CPU, REFERENCE = 1, 2, 3
NO_BACKWARD = "convstep has no backward pass: call it under torch.no_grad() or torch.inference_mode()"

open_context = functools.cache(_native.open_context)
T = TypeVar("T")


class Forced(NamedTuple):
    backend: int
    kernel: str


forced: ContextVar[Forced | None] = ContextVar("convstep.forced", default=None)
"""Set by cross_check. The reference backend leaves y unrounded."""


def place(x: Tensor, name: str = "x") -> tuple["_native.Context", int]:
    """The context and the stream for work on the device of `x`."""
    choice = forced.get()
    if x.is_cuda:
        index = x.get_device()
        return open_context(CUDA, index, 0, choice and choice.kernel), torch._C._cuda_getCurrentRawStream(
            index
        )
    if not x.is_cpu:
        raise ValueError(f"{name} is on {x.device}, expected a CUDA device or the CPU")
    backend, kernel = choice or (CPU, None)
    return open_context(backend, 0, torch.get_num_threads(), kernel), 0


def is_unrounded() -> bool:
    return not is_dynamo_compiling() and forced.get() == (REFERENCE, "reference")


def is_traced(x: object, *others: object) -> bool:
    """Whether a call must go through its registered op, which costs more than a whole small step.

    Also refuses a call whose gradient would be lost.
    """
    if not isinstance(x, Tensor):
        raise TypeError(f"x is a {type(x).__name__}, expected a torch.Tensor")
    if is_grad_enabled():
        for tensor in (x, *others):
            if getattr(tensor, "requires_grad", False):
                raise RuntimeError(NO_BACKWARD)
    if is_dynamo_compiling():
        return True
    if forward_ad._current_level >= 0 and any(
        isinstance(each, Tensor) and forward_ad.unpack_dual(each).tangent is not None for each in (x, *others)
    ):
        raise RuntimeError("convstep has no forward-mode derivative")
    return type(x) is not Tensor or _len_torch_dispatch_stack() > 0 or x.is_meta


def choose(name: str, value: object, choices: Mapping[object, T]) -> T:
    """An option's meaning, in any letter case."""
    key = value.lower() if isinstance(value, str) else value
    if not isinstance(key, (str, bool, type(None))) or key not in choices:
        raise ValueError(f"{name} is {value!r}, expected one of {', '.join(map(repr, choices))}")
    return choices[key]


def expect_tensor(name: str, value: object, rank: int, shape: str) -> None:
    """For the arguments that outputs are shaped after. The library checks the rest."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}, expected a torch.Tensor")
    if value.dim() != rank:
        raise ValueError(f"{name} has shape {tuple(value.shape)}, expected {shape}")


def empty_clip_like(x: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Channels-last if `x` is, also as a slice, and else NCDHW."""
    last = x.shape[1] > 1 and x.stride(1) == 1 and not x.is_contiguous()
    return torch.empty(
        shape,
        dtype=dtype,
        device=x.device,
        memory_format=torch.channels_last_3d if last else torch.contiguous_format,
    )
