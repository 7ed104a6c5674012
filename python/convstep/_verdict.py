"""The library's verdict on a result, and the report that cross_check makes of such verdicts."""

import math
import textwrap
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _native


@dataclass(frozen=True)
class KernelResult:
    backend: str
    kernel: str
    skipped: str | None = None
    """Why the kernel did not run. Then `ok` is true, and the other fields mean nothing."""
    error: float = math.nan
    """|got - want| / |want| over y; NaN if either holds a NaN."""
    worst: float = math.nan
    """The largest difference of one element: of a wrong one, if there is any."""
    worst_index: tuple[int, ...] = ()
    carry_exact: bool = False
    ok: bool = True
    reason: str | None = None
    """For a miss: what is wrong and where, in words."""
    got: float = math.nan
    """y at `worst_index`."""
    want: float = math.nan
    """The reference's y there, unrounded."""
    wrong: int = 0
    """How many elements of y are past their limits."""
    box: tuple[slice, ...] | None = field(default=None, hash=False)
    """The smallest box that holds them, so that `y[box]` shows them."""
    carry_index: tuple[int, ...] | None = None
    """The first element of the carry whose bits differ."""

    def __str__(self) -> str:
        return self._row(12)

    def _row(self, name_width: int) -> str:
        row = f"{self.backend:<8}{self.kernel:<{name_width - 1}} "
        if self.skipped:
            return f"{row}skipped: {self.skipped}"
        if self.reason and not self.worst_index and math.isnan(self.error):
            row += f"{'-':<10}{'-':<9}MISS"
        else:
            carry, verdict = "exact" if self.carry_exact else "differs", "ok" if self.ok else "MISS"
            row += f"{self.error:<10.2e}{carry:<9}{verdict:<9}{self.worst:.2e} at {self.worst_index}"
        return f"{row}\n{textwrap.indent(self.reason, '    ')}" if self.reason else row


@dataclass(frozen=True)
class CrossCheck:
    """True if all that ran have each element within its limit, an error within `gate` and an exact carry."""

    operation: str
    gate: float
    results: tuple[KernelResult, ...]

    @property
    def ok(self) -> bool:
        return all(result.ok for result in self.results)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        verdict = "ok" if self.ok else "MISS"
        width = max([12, *(len(result.kernel) + 2 for result in self.results)])
        title = f"{self.operation} against the fp32 reference, gate {self.gate:.2e}: {verdict}"
        heading = f"backend {'kernel':<{width}}error     carry    verdict  worst element"
        return "\n".join([title, heading, *(result._row(width) for result in self.results)])


class Outputs(NamedTuple):
    """A candidate's may be anything."""

    y: Any
    carry: Any


def flaw_of(name: str, got: object, shape: torch.Size, dtype: torch.dtype) -> str | None:
    """Why `got` cannot even be compared."""
    if not isinstance(got, Tensor):
        return f"{name} is {'None' if got is None else f'a {type(got).__name__}'}, expected a tensor"
    if got.is_meta or got.is_nested or got.layout != torch.strided:
        return f"{name} is no dense tensor in memory"
    if got.shape != shape:
        return f"{name} has shape {tuple(got.shape)}, expected {tuple(shape)}"
    if got.dtype != dtype:
        return f"{name} is {got.dtype}, expected {dtype}"
    try:
        _native.check_tensor(name, got)
    except ValueError as unreadable:
        return str(unreadable)
    return None


def _dense(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().resolve_neg().contiguous()


class Expected:
    """The reference's values with their slack, and its carry."""

    def __init__(
        self,
        operation: int,
        math: int,
        dtype: torch.dtype,
        values: Tensor,
        slack: Tensor,
        carry: Tensor | None,
        is_tf32: bool = False,
    ) -> None:
        self.operation, self.math, self.dtype, self.is_tf32 = operation, math, dtype, is_tf32
        self.values, self.slack = _dense(values), _dense(slack)
        self.carry = None if carry is None else _dense(carry)

    def _verdict(self, y: Tensor, carry: Tensor | None) -> "_native.Verdict":
        return _native.judge(
            self.operation, self.math, self.is_tf32, y, carry, y.float(), self.values, self.slack, self.carry
        )

    def gate(self) -> float:
        """It follows the data, and so is that of any verdict, such as the one on the reference itself."""
        return self._verdict(self.values.to(self.dtype), self.carry)[2]

    def judge(self, backend: str, kernel: str, got: Outputs, misdeed: str | None = None) -> KernelResult:
        """`misdeed` makes it a miss whatever the values are."""
        flaw = flaw_of("y", got.y, self.values.shape, self.dtype)
        if self.carry is not None:
            flaw = flaw or flaw_of("the carry", got.carry, self.carry.shape, self.carry.dtype)
        if flaw:
            return KernelResult(backend, kernel, ok=False, reason=flaw)
        carry = None if self.carry is None else _dense(got.carry)
        ok, error, _, explanation, y_faults, carry_faults = self._verdict(_dense(got.y), carry)
        wrong, first, last, index, value, wanted = y_faults
        differing, _, _, carry_index, _, _ = carry_faults
        rank = self.values.ndim if self.values.numel() else 0
        return KernelResult(
            backend,
            kernel,
            error=error,
            worst=0.0 if value == wanted else abs(value - wanted),
            worst_index=index[:rank],
            carry_exact=not differing,
            ok=ok and not misdeed,
            reason="\n".join(filter(None, [misdeed, explanation])) or None,
            got=value,
            want=wanted,
            wrong=wrong,
            box=tuple(slice(first[i], last[i] + 1) for i in range(rank)) if wrong else None,
            carry_index=carry_index[: carry.ndim] if carry is not None and differing else None,
        )
