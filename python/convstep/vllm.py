"""The conv1d update in vLLM's convention."""

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from . import _native
from ._conv1d import ACTIVATIONS, KEEPS_LAYOUT, renamed
from ._runtime import choose, expect_tensor, is_traced, is_unrounded, place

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
    context, stream = place(x)
    try:
        _native.vllm_conv1d_update(
            context,
            stream,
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
    increment_version((y, conv_state))


_op = torch.library.custom_op(
    "convstep::vllm_conv1d_update", _update, mutates_args=["y", "conv_state"], tags=KEEPS_LAYOUT
)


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
    update = _op if is_traced(x, conv_state, weight, bias, out) else _update
    expect_tensor("conv_state", conv_state, 3, "(slots, D, L)")
    silu = choose("activation", activation, _ACTIVATIONS)
    if is_unrounded():
        y = (x if out is None else out).to(torch.float32, copy=True)
    elif out is not None:
        y = out
    else:
        y = x if x.dtype == conv_state.dtype else x.clone()
    update(
        None if y is x else x,
        y,
        conv_state,
        weight,
        bias,
        silu,
        conv_state_indices,
        num_accepted_tokens,
        query_start_loc,
        initial_state_idx,
        block_idx_last_scheduled_token,
        -1 if null_block_id is None else null_block_id,
    )
    return y
