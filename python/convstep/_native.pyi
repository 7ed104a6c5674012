from collections.abc import Callable

from torch import Tensor

class Context: ...

version: str

def open_context(backend: int, device: int, threads: int, kernel: str | None, /) -> Context: ...
def kernel_at(context: Context, index: int, /) -> tuple[str, int, bool, str | None] | None:
    """Name, operation, whether it is a variant, and why it is unavailable."""

def pack(
    context: Context, stream: int, weight: Tensor, math: int, allocate: Callable[[int], Tensor], /
) -> tuple[Tensor, bytes]: ...
def conv3d(
    context: Context,
    stream: int,
    x: Tensor,
    cache: Tensor | None,
    record: bytes | None,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    y: Tensor,
    cache_out: Tensor | None,
    history: int,
    row_padding: int,
    column_padding: int,
    math: int,
    allocate: Callable[[int], Tensor],
    /,
) -> None:
    """With a `record`, `weight` is the buffer that it refers to."""

def conv1d_decode_step(
    context: Context,
    stream: int,
    x: Tensor,
    state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    y: Tensor,
    state_out: Tensor,
    /,
) -> None: ...
def conv1d_update(
    context: Context,
    stream: int,
    x: Tensor,
    state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    y: Tensor,
    silu: bool,
    slots: Tensor | None,
    ring_positions: Tensor | None,
    /,
) -> None:
    """In place. The history is a slot's last columns, and padding rows get zeros."""

def vllm_conv1d_update(
    context: Context,
    stream: int,
    x: Tensor,
    state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    y: Tensor,
    silu: bool,
    slots: Tensor | None,
    accepted_tokens: Tensor | None,
    token_offsets: Tensor | None,
    read_choice: Tensor | None,
    write_choice: Tensor | None,
    null_slot: int,
    /,
) -> None:
    """In place. The history is a slot's first columns, and padding rows are left alone."""

def norm_silu(context: Context, stream: int, x: Tensor, gamma: Tensor, y: Tensor, silu: bool, /) -> None: ...
