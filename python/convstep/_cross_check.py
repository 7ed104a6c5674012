"""Every kernel against the fp32 reference, on the caller's own tensors."""

import inspect
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from . import _native, vllm
from ._conv1d import causal_conv1d_decode_step, causal_conv1d_update
from ._conv3d import PackedWeight, causal_conv3d_cache_step
from ._norm import norm_silu
from ._runtime import CPU, CUDA, REFERENCE, Forced, forced, open_context

# The library's number for each operation, and the largest error that passes.
OPERATIONS: dict[Callable[..., Any], tuple[int, float]] = {
    causal_conv3d_cache_step: (0, 1e-2),
    causal_conv1d_decode_step: (1, 4e-3),
    causal_conv1d_update: (1, 4e-3),
    vllm.causal_conv1d_update: (1, 4e-3),
    norm_silu: (2, 4e-3),
}


@dataclass(frozen=True)
class KernelResult:
    backend: str
    kernel: str
    skipped: str | None = None
    """Why the kernel did not run. Then `ok` is true, and the other fields mean nothing."""
    error: float = math.nan
    """|got - want| / |want| over y; NaN if either holds a NaN."""
    worst: float = math.nan
    """The largest difference of one element."""
    worst_index: tuple[int, ...] = ()
    carry_exact: bool = False
    ok: bool = True

    def __str__(self) -> str:
        start = f"{self.backend:<8}{self.kernel:<12}"
        if self.skipped:
            return f"{start}skipped: {self.skipped}"
        carry, verdict = "exact" if self.carry_exact else "differs", "ok" if self.ok else "MISS"
        return f"{start}{self.error:<10.2e}{carry:<9}{verdict:<9}{self.worst:.2e} at {self.worst_index}"


@dataclass(frozen=True)
class CrossCheck:
    """True if every kernel that ran is within `gate`, with a bit-exact carry."""

    operation: str
    gate: float
    results: tuple[KernelResult, ...]

    @property
    def ok(self) -> bool:
        return all(result.ok for result in self.results)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        title = (
            f"{self.operation} against the fp32 reference, gate {self.gate:g}: {'ok' if self.ok else 'MISS'}"
        )
        heading = "backend kernel      error     carry    verdict  worst element"
        return "\n".join([title, heading, *map(str, self.results)])


def _copy_to(tensor: Tensor, device: torch.device) -> Tensor:
    """With the same strides and alignment, since those choose a kernel's path."""
    if tensor.numel() == 0:
        return tensor.detach().to(device)
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    offset = tensor.data_ptr() % 16 // tensor.element_size()
    memory = torch.empty(offset + span, dtype=tensor.dtype, device=device)
    memory[offset:] = tensor.detach().as_strided((span,), (1,))
    return memory.as_strided(tensor.shape, tensor.stride(), offset)


def _run(
    op: Callable[..., Any], arguments: dict[str, Any], choice: Forced, device: torch.device
) -> tuple[Tensor, Tensor | None]:
    """Returns y and the carry, on the CPU."""
    copies = {
        name: _copy_to(each, device) if isinstance(each, Tensor) else each for name, each in arguments.items()
    }
    token = forced.set(choice)
    try:
        result = op(**copies)
    finally:
        forced.reset(token)
    y, carry = result if isinstance(result, tuple) else (result, copies.get("conv_state"))
    return y.cpu(), None if carry is None else carry.cpu().contiguous().view(torch.uint8)


def _kernels(backend: int, device: torch.device, operation: int) -> Iterator[tuple[str, str | None]]:
    context = open_context(backend, device.index or 0, 0, None)
    indices = itertools.count()
    while kernel := _native.kernel_at(context, next(indices)):
        name, its_operation, is_variant, unavailable = kernel
        if its_operation == operation and not is_variant:
            yield name, unavailable


def _judge(
    backend: str,
    kernel: str,
    got: tuple[Tensor, Tensor | None],
    want: tuple[Tensor, Tensor | None],
    gate: float,
) -> KernelResult:
    carry_exact = got[1] is None or want[1] is None or torch.equal(got[1], want[1])
    if want[0].numel() == 0:
        return KernelResult(backend, kernel, None, 0.0, 0.0, (), carry_exact, carry_exact)
    difference = (got[0].double() - want[0]).abs()
    error = float(difference.norm() / want[0].double().norm()) if difference.any() else 0.0
    index = tuple(int(i) for i in torch.unravel_index(difference.argmax(), difference.shape))
    return KernelResult(
        backend,
        kernel,
        None,
        error,
        float(difference[index]),
        index,
        carry_exact,
        error <= gate and carry_exact,
    )


def cross_check(op: Callable[..., Any], *tensors: Any, **options: Any) -> CrossCheck:
    """Runs `op` with these arguments on every kernel of every backend present, each time on copies.

    The reference does about a billion multiplies a second, so crop a large layer first.
    """
    if op not in OPERATIONS:
        raise TypeError(f"op is {op!r}, expected one of convstep's operations")
    operation, gate = OPERATIONS[op]
    arguments = inspect.signature(op).bind(*tensors, **options).arguments
    if isinstance(arguments.get("weight"), PackedWeight):
        raise TypeError("weight is packed for one kernel: pass the plain tensor")
    cpu = torch.device("cpu")
    want = _run(op, arguments, Forced(REFERENCE, "reference"), cpu)

    backends = [(CPU, cpu)]
    if torch.cuda.is_available():
        x = arguments["x"]
        backends.insert(
            0, (CUDA, x.device if x.is_cuda else torch.device("cuda", torch.cuda.current_device()))
        )
    results = []
    for backend, device in backends:
        try:
            kernels = list(_kernels(backend, device, operation))
        except RuntimeError as absent:
            kernels = [("-", str(absent))]
        for name, reason in kernels:
            try:
                got = None if reason else _run(op, arguments, Forced(backend, name), device)
            except NotImplementedError as declined:
                got, reason = None, str(declined).rpartition(": ")[2]
            results.append(
                _judge(device.type, name, got, want, gate) if got else KernelResult(device.type, name, reason)
            )
    return CrossCheck(op.__name__, gate, tuple(results))
