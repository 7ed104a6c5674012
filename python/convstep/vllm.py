"""The conv1d of prompts and of decode steps, in vLLM's conventions."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from . import _native
from ._conv1d import KEEPS_LAYOUT, renamed
from ._no_backward import with_backward_refused, writable
from ._packed import (
    ENGINE_ACTIVATIONS,
    count_prompts,
    expect_room_for_drafts,
    null_slot,
    packed_prompts,
    trimmed,
)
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

__all__ = ["causal_conv1d_fn", "causal_conv1d_update"]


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
    enable_pdl: bool = False,
) -> Tensor:
    """Updates a pool of states in place, as vLLM's function of this name does, and returns `y`.

    `y` is `out` if that is given, else `x` itself if the pool has its type, and else a new tensor. Rows that
    are null, empty or out of range are left alone. `max_query_len`, `validate_data`,
    `launch_dependent_kernels` and `enable_pdl` change nothing: convstep needs no bound, always validates, and
    always uses programmatic dependent launch where that is safe.

    B is the length of `conv_state_indices` if there is a `query_start_loc`, and else that of `x`. Index
    tensors may be longer. If an argument needs a gradient, the result is a copy of `y`, and a backward pass
    through it raises.

    Args:
        x: (B, D) or (B, D, T); (tokens, D) with `query_start_loc`.
        conv_state: (slots, D, L) with any strides. The history is its first W - 1 columns.
        weight: (D, W), with W from 2 to 8.
        conv_state_indices: (B), each row's slot; (B, n) for prefix caching.
        num_accepted_tokens: (B), for speculative decoding.
        query_start_loc: (B + 1); row b owns the tokens from entry b to entry b + 1.
        null_block_id: the slot that marks a padding row, or None.
        block_idx_last_scheduled_token: (B), the column of `conv_state_indices` whose slot is written.
        initial_state_idx: (B), the column whose slot is read.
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
    silu = choose("activation", activation, ENGINE_ACTIVATIONS)
    if accepted is not None and offsets is None:
        expect_room_for_drafts(x, conv_state, weight)
    rows = _count_rows(x, slots, offsets)
    if rows is not None:
        slots, offsets = trimmed(slots, rows), trimmed(offsets, rows + 1)
        accepted, read, write = trimmed(accepted, rows), trimmed(read, rows), trimmed(write, rows)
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
        null_slot("null_block_id", null_block_id),
    )
    return y


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    conv_states: Tensor,
    query_start_loc: Tensor,
    cache_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    activation: bool | str | None = "silu",
    pad_slot_id: int | None = -1,
    null_block_id: int | None = 0,
    metadata: object = None,
    validate_data: bool = False,
) -> Tensor:
    """Convolves packed prompts, as vLLM's function of this name does, and returns a new `y` like `x`.

    Each row's last W - 1 tokens go to the first columns of its slot. Padding rows get zeros, and tokens that
    belong to no row are unspecified. `metadata` only schedules vLLM's kernel, and convstep always validates.
    A backward pass through `y` raises.

    Args:
        x: (D, tokens) with any strides.
        weight: (D, W), with W from 2 to 8.
        conv_states: (slots, D, L) with any strides.
        query_start_loc: (B + 1); row b owns the tokens from entry b to entry b + 1.
        cache_indices: (B) or longer, each row's slot. Of (B, n), the first column.
        has_initial_state: (B) or longer, whether a row continues from its slot. Without it, none does.
        pad_slot_id, null_block_id: each a slot that marks a padding row, or None.
    """
    count_prompts(x, query_start_loc)
    expect_tensor("conv_states", conv_states, 3, "(slots, D, L)")
    slots, pad = cache_indices, null_slot("pad_slot_id", pad_slot_id)
    if pad >= 0 and isinstance(slots, Tensor):  # the library knows one such slot, beside the negative ones
        slots = slots.masked_fill(slots == pad, -1)
    null = null_slot("null_block_id", null_block_id)
    return packed_prompts(
        x, weight, bias, conv_states, query_start_loc, slots, has_initial_state, activation, null
    )
