"""The decode step of transformers' models, each of which calls a global of its own modeling module."""

import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from .._conv1d import ACTIVATIONS, causal_conv1d_update
from .report import PatchReport

FAMILIES = {"Mamba2Mixer": "Mamba2", "Qwen3NextGatedDeltaNet": "Qwen3-Next", "Lfm2ShortConv": "LFM2"}
FUNCTION = "causal_conv1d_update"


@dataclass
class Replacement:
    stock: Callable[..., Tensor]
    models: "weakref.WeakSet[nn.Module]" = field(default_factory=weakref.WeakSet)


_replacements: dict[ModuleType, Replacement] = {}


def _instead_of(stock: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def update(
        x: Tensor,
        conv_state: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
        **others: Any,
    ) -> Tensor:
        """Every model of the family comes through here, patched or not, so what we cannot serve goes on."""
        needs_gradient = torch.is_grad_enabled() and any(
            each is not None and each.requires_grad for each in (x, conv_state, weight, bias)
        )
        fits = activation in ACTIVATIONS and 2 <= weight.shape[1] <= 4 and x.dtype != torch.float64
        ours = fits and (x.is_cuda or x.is_cpu) and not needs_gradient
        return (causal_conv1d_update if ours else stock)(x, conv_state, weight, bias, activation, **others)

    return update


def patch(model: nn.Module) -> PatchReport | None:
    report, sources = PatchReport(type(model).__name__), set()
    for name, module in model.named_modules():
        for kind in type(module).__mro__:
            if kind.__name__ in FAMILIES and kind.__module__.startswith("transformers."):
                sources.add(sys.modules[kind.__module__])
                report.served[name] = f"each decode step's conv1d, through {kind.__module__}.{FUNCTION}"
    for source in sources:
        if not callable(getattr(source, FUNCTION, None)):
            version = sys.modules["transformers"].__version__
            raise RuntimeError(f"in transformers {version}, {source.__name__} has no {FUNCTION} to replace")
    for source in sources:
        if source not in _replacements:
            _replacements[source] = Replacement(getattr(source, FUNCTION))
            setattr(source, FUNCTION, _instead_of(_replacements[source].stock))
        _replacements[source].models.add(model)
    return report if sources else None


def unpatch(model: nn.Module) -> None:
    for source, replacement in list(_replacements.items()):
        replacement.models.discard(model)
        if not replacement.models:
            setattr(source, FUNCTION, _replacements.pop(source).stock)
