"""The conv1d update in vLLM's convention."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from . import _native
from ._conv1d import ACTIVATIONS, KEEPS_LAYOUT, renamed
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

__all__ = ["causal_conv1d_update"]

_ACTIVATIONS = ACTIVATIONS | {True: True, False: False}


def _update(
    x: Tensor | None,
    y: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    silu: bool,
    slots: Tensor | None,
    accepted: Tensor | None,
    offsets: Tensor | None,
    read: Tensor | None,
    write: Tensor | None,
    null_slot: int,
) -> None:
    """Without `x`, the tokens are in `y`: an op may not be given one tensor twice and write it."""
    x = y if x is None else x
    try:
        launch(
            _native.vllm_conv1d_update,
            x,
            conv_state,
            weight,
            bias,
            y,
            silu,
            slots,
            accepted,
            offsets,
            read,
            write,
            null_slot,
        )
    except (TypeError, ValueError) as error:
        raise renamed(
            error,
            y="x" if y is x else "out",
            accepted_tokens="num_accepted_tokens",
            token_offsets="query_start_loc",
            read_choice="initial_state_idx",
            write_choice="block_idx_last_scheduled_token",
        ) from None
    if not forced.get():
        increment_version((y, conv_state))


_op = torch.library.custom_op(
    "convstep::vllm_conv1d_update", _update, mutates_args=["y", "conv_state"], tags=KEEPS_LAYOUT
)
_op.register_fake(
    rehearsal(
        _update,
        y="out",
        slots="conv_state_indices",
        accepted="num_accepted_tokens",
        offsets="query_start_loc",
        read="initial_state_idx",
        write="block_idx_last_scheduled_token",
    )
)


def _null_slot(null_block_id: Any) -> int:
    if null_block_id is None:
        return -1
    if not hasattr(null_block_id, "__index__"):
        raise TypeError(f"null_block_id is {null_block_id!r}, expected an int or None")
    return max(-1, min(operator.index(null_block_id), 2**31))  # no int32 names a slot past those


def _trimmed(indices: Any, count: int) -> Any:
    """vLLM keeps its indices in buffers for the largest batch. The library refuses whatever else is amiss."""
    if isinstance(indices, Tensor) and indices.ndim > 0 and indices.shape[0] > count:
        return indices[:count]
    return indices


def _count_rows(x: Tensor, slots: Any, offsets: Any) -> int | None:
    if offsets is None:
        return x.shape[0] if x.ndim else None
    return slots.shape[0] if isinstance(slots, Tensor) and slots.ndim else None


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: bool | str | None = None,
    conv_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    query_start_loc: Tensor | None = None,
    max_query_len: int = -1,
    null_block_id: int | None = 0,
    block_idx_last_scheduled_token: Tensor | None = None,
    initial_state_idx: Tensor | None = None,
    validate_data: bool = False,
    launch_dependent_kernels: bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Updates a pool of states in place, as vLLM's function of this name does, and returns `y`.

    `y` is `out` if that is given, else `x` itself if the pool has its type, and else a new tensor. Rows that
    are null, empty or out of range are left alone. `max_query_len`, `validate_data` and
    `launch_dependent_kernels` change nothing: convstep needs no bound, always validates, and always lets
    the next kernel start early where that is safe.

    B is the length of `conv_state_indices` if there is a `query_start_loc`, and else that of `x`. Index
    tensors may be longer. If an argument needs a gradient, the result is a copy of `y`, and a backward pass
    through it raises.

    Args:
        x: (B, D) or (B, D, T); (tokens, D) with `query_start_loc`.
        conv_state: (slots, D, L) with any strides. The history is its first W - 1 columns.
        weight: (D, W), with W from 2 to 4.
        conv_state_indices: (B) int32, each row's slot; (B, n) for prefix caching.
        num_accepted_tokens: (B) int32, for speculative decoding.
        query_start_loc: (B + 1) int32; row b owns the tokens from entry b to entry b + 1.
        null_block_id: the slot that marks a padding row, or None.
        block_idx_last_scheduled_token: (B) int32, the column of `conv_state_indices` whose slot is written.
        initial_state_idx: (B) int32, the column whose slot is read.
    """
    slots, offsets = conv_state_indices, query_start_loc
    accepted, read, write = num_accepted_tokens, initial_state_idx, block_idx_last_scheduled_token
    if needs_gradient(x, conv_state, weight, bias, out):
        overwrites_x = out is x or (
            out is None and getattr(x, "dtype", None) == getattr(conv_state, "dtype", None)
        )
        with torch.no_grad():
            y = causal_conv1d_update(
                writable(x) if overwrites_x else x,
                writable(conv_state),
                weight,
                bias,
                activation,
                slots,
                accepted,
                offsets,
                null_block_id=null_block_id,
                block_idx_last_scheduled_token=write,
                initial_state_idx=read,
                out=writable(out),
            )
        return with_backward_refused(y, x, conv_state, weight, bias, out)

    update = (
        _op if is_traced(x, conv_state, weight, bias, out, slots, offsets, accepted, read, write) else _update
    )
    expect_tensor("conv_state", conv_state, 3, "(slots, D, L)")
    silu = choose("activation", activation, _ACTIVATIONS)
    rows = _count_rows(x, slots, offsets)
    if rows is not None:
        slots, offsets = _trimmed(slots, rows), _trimmed(offsets, rows + 1)
        accepted, read, write = _trimmed(accepted, rows), _trimmed(read, rows), _trimmed(write, rows)
    if is_unrounded():
        y = (x if out is None else out).to(torch.float32, copy=True)
    elif out is not None:
        y = out
    elif x.dtype == conv_state.dtype:
        y = x
    else:
        if update is _update:
            _native.check_tensor("x", x)  # clone() would read a freed storage
        y = x.clone()
    if update is _op:
        expect_writable(conv_state=conv_state, **{"x" if y is x else "out": y})
    update(
        None if y is x else x,
        y,
        conv_state,
        weight,
        bias,
        silu,
        slots,
        accepted,
        offsets,
        read,
        write,
        _null_slot(null_block_id),
    )
    return y
