"""The conv1d step: functional, and in place in the convention of the causal-conv1d package."""

import re

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from . import _native
from ._no_backward import with_backward_refused, writable
from ._rehearsal import rehearsal
from ._runtime import (
    choose,
    expect_tensor,
    expect_writable,
    forced,
    is_traced,
    is_unrounded,
    launch,
    needs_gradient,
)

ACTIVATIONS: dict[object, bool] = {None: False, "silu": True, "swish": True}
KEEPS_LAYOUT = [torch.Tag.needs_fixed_stride_order]


def renamed(error: Exception, **names: str) -> Exception:
    """The library's error, with its neutral names for arguments turned into the caller's."""
    names |= {"state": "conv_state", "state_out": "conv_state", "slots": "conv_state_indices"}
    pattern = rf"(?:^|(?<=overlaps ))({'|'.join(names)})\b"
    return type(error)(re.sub(pattern, lambda found: names[found[1]], str(error)))


def _new_output(x: Tensor) -> Tensor:
    return (
        torch.empty_like(x, dtype=torch.float32) if forced.get() and is_unrounded() else torch.empty_like(x)
    )


def _decode(x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    y, state_out = _new_output(x), torch.empty_like(state)
    launch(_native.conv1d_decode_step, x, state, weight, bias, y, state_out)
    return y, state_out


_decode_op = torch.library.custom_op(
    "convstep::conv1d_decode_step", _decode, mutates_args=(), tags=KEEPS_LAYOUT
)
_decode_op.register_fake(rehearsal(_decode))


def causal_conv1d_decode_step(
    x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """One token a row through a depthwise causal convolution and SiLU. Returns `y` and the new state.

    Args:
        x: (B, D).
        state: (B, D, W - 1), oldest first. Of more columns, the last W - 1 are the history.
        weight: (D, W), with W from 2 to 4.
        bias: (D).
    """
    step = _decode_op if is_traced(x, state, weight, bias) else _decode
    if not isinstance(state, Tensor) or x.ndim != 2 or state.ndim != 3 or state.shape[0] != x.shape[0]:
        expect_tensor("x", x, 2, "(B, D)")
        expect_tensor("state", state, 3, "(B, D, W - 1)")
        raise ValueError(f"state has {state.size(0)} rows, expected the {x.size(0)} of x")
    return step(x, state, weight, bias)


def _update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    silu: bool,
    ring: Tensor | None,
    slots: Tensor | None,
) -> Tensor:
    y = _new_output(x)
    try:
        launch(_native.conv1d_update, x, conv_state, weight, bias, y, silu, slots, ring)
    except (TypeError, ValueError) as error:
        raise renamed(error, ring_positions="cache_seqlens") from None
    if not forced.get():
        increment_version(conv_state)  # so that autograd refuses a saved copy that this has overwritten
    return y


_update_op = torch.library.custom_op(
    "convstep::conv1d_update", _update, mutates_args=["conv_state"], tags=KEEPS_LAYOUT
)
_update_op.register_fake(rehearsal(_update, ring="cache_seqlens", slots="conv_state_indices"))


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    """Updates a pool of states in place and returns a new `y`, as the causal-conv1d package does.

    It runs with gradients enabled too, and a backward pass through `y` then raises.

    Args:
        x: (B, D) or (B, D, T).
        conv_state: (slots, D, L) with any strides. The history is its last W - 1 columns.
        weight: (D, W), with W from 2 to 4.
        bias: (D).
        activation: None, "silu" or "swish".
        cache_seqlens: (B) int32. If given, each state is a ring, and this is where the tokens go.
        conv_state_indices: (B) int32, each row's slot. A row whose slot does not exist gets zeros.
    """
    indices = cache_seqlens, conv_state_indices
    if needs_gradient(x, conv_state, weight, bias):
        with torch.no_grad():
            y = causal_conv1d_update(x, writable(conv_state), weight, bias, activation, *indices)
        return with_backward_refused(y, x, conv_state, weight, bias)
    update = _update_op if is_traced(x, conv_state, weight, bias, *indices) else _update
    if update is _update_op:
        expect_writable(conv_state=conv_state)
    if conv_state_indices is not None:
        expect_tensor("conv_state_indices", conv_state_indices, 1, "(B)")
    silu = choose("activation", activation, ACTIVATIONS)
    return update(x, conv_state, weight, bias, silu, cache_seqlens, conv_state_indices)
