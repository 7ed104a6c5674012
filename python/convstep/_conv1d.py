"""conv1d: the functional step, the causal-conv1d package's functions, and the entry for the engines'."""

import re
from collections.abc import Sequence
from typing import Any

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
    names = {"state": "conv_state", "state_out": "conv_state", "slots": "conv_state_indices"} | names
    pattern = rf"(?:^|(?<=overlaps ))({'|'.join(names)})\b"
    return type(error)(re.sub(pattern, lambda found: names[found[1]], str(error)))


def new_output(x: Tensor) -> Tensor:
    return torch.empty_like(x, dtype=torch.float32) if is_unrounded() else torch.empty_like(x)


def _decode(x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    y, state_out = new_output(x), torch.empty_like(state)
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
        weight: (D, W), with W from 2 to 8.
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
    y = new_output(x)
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
        weight: (D, W), with W from 2 to 8.
        bias: (D).
        activation: None, "silu" or "swish".
        cache_seqlens: (B) integers. If given, each state is a ring, and this is where the tokens go.
        conv_state_indices: (B) integers, each row's slot. A row whose slot does not exist gets zeros.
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


def _run(
    x: Tensor | None,
    y: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor | None,
    state_out: Tensor | None,
    reads_state_out: bool,
    silu: bool,
    history_first: bool,
    zero_padding: bool,
    null_slot: int,
    indices: Sequence[Tensor | None],
    names: str,
) -> None:
    """An op may not get one tensor twice and write it. Hence `reads_state_out`, and no `x` if it is `y`."""
    x, state = y if x is None else x, state_out if reads_state_out else state
    options = silu, history_first, zero_padding, null_slot
    try:
        launch(_native.conv1d, x, state, weight, bias, y, state_out, *options, *indices)
    except (TypeError, ValueError) as error:
        raise renamed(error, **dict(each.split("=") for each in names.split())) from None
    if not forced.get():
        increment_version(y if state_out is None else (y, state_out))


_run_op = torch.library.custom_op(
    "convstep::conv1d", _run, mutates_args=["y", "state_out"], tags=KEEPS_LAYOUT
)
_run_op.register_fake(rehearsal(_run))


def run_conv1d(
    x: Tensor,
    y: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    silu: bool,
    state: Tensor | None = None,
    state_out: Tensor | None = None,
    history_first: bool = False,
    zero_padding: bool = False,
    slots: Tensor | None = None,
    token_offsets: Tensor | None = None,
    has_history: Tensor | None = None,
    sequence_ids: Tensor | None = None,
    accepted_tokens: Tensor | None = None,
    read_choice: Tensor | None = None,
    write_choice: Tensor | None = None,
    ring_positions: Tensor | None = None,
    null_slot: int = -1,
    names: str = "",
) -> None:
    """Writes `y` and `state_out`, which may be the very objects `x` and `state`. See convstep_conv1d_args.

    Args:
        names: what the caller calls these arguments, for messages: "y=out slots=cache_indices".
    """
    indices = [
        slots,
        token_offsets,
        has_history,
        sequence_ids,
        accepted_tokens,
        read_choice,
        write_choice,
        ring_positions,
    ]
    run = _run_op if is_traced(x, y, weight, bias, state, state_out, *indices) else _run
    if run is _run_op:
        expect_writable(y=y, state_out=state_out)
    shared = state is state_out
    tensors = None if x is y else x, y, weight, bias, None if shared else state, state_out
    run(*tensors, shared, silu, history_first, zero_padding, null_slot, indices, names)


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Any:
    """Convolves whole prompts, as the causal-conv1d package does. Returns `y`, or `y` and the final states.

    It runs with gradients enabled too, and a backward pass through a result then raises.

    Args:
        x: (B, D, T), quickest if contiguous along D or along T. `y` has the same order in memory.
        weight: (D, W), with W from 2 to 8.
        bias: (D).
        seq_idx: (B, T) integers. A token sees only those with its own index, and gives zero if that is
            negative. Goes with neither initial nor final states.
        initial_states: (B, D, W - 1), the tokens before `x`; by default zeros.
        final_states_out: (B, D, W - 1), where the final states go if they are asked for. It may be
            `initial_states`.
        activation: None, "silu" or "swish".
    """
    final = final_states_out if return_final_states else None
    inputs = x, weight, bias, initial_states, final
    if needs_gradient(*inputs):
        with torch.no_grad():
            result = causal_conv1d_fn(
                x, weight, bias, seq_idx, initial_states, return_final_states, writable(final), activation
            )
        if return_final_states:
            return tuple(with_backward_refused(each, *inputs) for each in result)
        return with_backward_refused(result, *inputs)

    expect_tensor("x", x, 3, "(B, D, T)")
    expect_tensor("weight", weight, 2, "(D, W)")
    silu = choose("activation", activation, ACTIVATIONS)
    rows, channels, tokens = x.shape
    for name, states in ("initial_states", initial_states), ("final_states_out", final):
        if states is not None:
            expect_tensor(name, states, 3, "(B, D, W - 1)")
            if states.shape[0] != rows:
                raise ValueError(f"{name} has {states.shape[0]} rows, expected the {rows} of x")
    if return_final_states and final is None:
        like = x if initial_states is None else initial_states
        columns = max(weight.shape[1] - 1, 0) if initial_states is None else initial_states.shape[2]
        final = like.new_empty(rows, columns, channels).transpose(1, 2)
    y = new_output(x)
    names = "state=initial_states state_out=final_states_out sequence_ids=seq_idx"
    run_conv1d(
        x,
        y,
        weight,
        bias,
        silu=silu,
        state=initial_states,
        state_out=final,
        sequence_ids=seq_idx,
        names=names,
    )
    if final is None:
        return y
    if tokens == 0:  # an empty row touches no state
        final.copy_(torch.zeros_like(final) if initial_states is None else initial_states)
    return y, final
