"""The decode step of transformers' models, each of which calls a global of its own modeling module."""

import sys
import uuid
import warnings
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from .._conv1d import ACTIVATIONS, causal_conv1d_update
from .._runtime import needs_gradient
from . import operands
from .report import PatchReport, warn_once

FAMILIES = {"Mamba2Mixer": "Mamba2", "Qwen3NextGatedDeltaNet": "Qwen3-Next", "Lfm2ShortConv": "LFM2"}
FUNCTION = "causal_conv1d_update"


def _layer_refusal(taps: int, activation: object) -> str | None:
    if not 2 <= taps <= 4:
        return f"its convolution has {taps} taps, not 2 to 4"
    return None if activation in ACTIVATIONS else f"its activation is {activation}, not SiLU"


def _call_refusal(
    x: Tensor, conv_state: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None
) -> str | None:
    tensors = [each for each in (x, conv_state, weight, bias) if each is not None]
    if needs_gradient(*tensors):
        return operands.NEEDS_GRADIENTS
    for each in tensors:
        if not operands.is_ordinary(each) or each.dtype not in operands.FLOAT_TYPES:
            return f"it has a {type(each).__name__} of {each.dtype}"
    return operands.input_refusal(x) or _layer_refusal(weight.shape[1], activation)


class Update:
    """Stands in for transformers' function, and passes on to it what convstep cannot serve."""

    def __init__(self, stock: Callable[..., Tensor]) -> None:
        self.stock, self.id, self.is_on = stock, uuid.uuid4().hex, True

    def __call__(
        self,
        hidden_states: Tensor,
        conv_state: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
        **others: Any,
    ) -> Tensor:
        call = (hidden_states, conv_state, weight, bias, activation)
        if self.is_on:
            reason = f"it has the argument {next(iter(others))}" if others else _call_refusal(*call)
            if reason is None:
                return causal_conv1d_update(*call)
            warn_once(self.id, reason)
        return self.stock(*call, **others)


@dataclass
class _Replacement:
    """An Update in the place of `holder.attribute`, for as long as a patched mixer needs it."""

    holder: Any
    attribute: str
    update: Update
    mixers: "weakref.WeakSet[nn.Module]" = field(default_factory=weakref.WeakSet)


_replacements: dict[ModuleType, _Replacement] = {}


def _replace(holder: Any, attribute: str) -> Update:
    update = Update(getattr(holder, attribute))
    vars(holder)[attribute] = update
    return update


def _restore(holder: Any, attribute: str, update: Update) -> None:
    update.is_on = False  # if someone has wrapped it since, it must stay, and now passes every call on
    if vars(holder).get(attribute) is update:
        del vars(holder)[attribute]
        if (
            getattr(holder, attribute, None) != update.stock
        ):  # unless the deletion has uncovered it, as a method
            vars(holder)[attribute] = update.stock


def _replace_global(source: ModuleType) -> _Replacement:
    # With the `kernels` package the global is an nn.Module, which unpickling a mixer needs to find there.
    function = getattr(source, FUNCTION)
    holder, attribute = (function, "forward") if isinstance(function, nn.Module) else (source, FUNCTION)
    return _Replacement(holder, attribute, _replace(holder, attribute))


def _mixers(name: str, model: nn.Module) -> Iterator[tuple[str, nn.Module, ModuleType]]:
    for path, module in model.named_modules(prefix=name):
        for kind in type(module).__mro__:
            if kind.__name__ in FAMILIES and kind.__module__.startswith("transformers."):
                yield path, module, sys.modules[kind.__module__]
                break


def _why_unreached(mixer: nn.Module, source: ModuleType) -> str | None:
    """Why a replacement of the global would not be called."""
    if hasattr(source, "is_fast_path_available") or not callable(getattr(source, FUNCTION, None)):
        version = sys.modules["transformers"].__version__
        return f"in transformers {version}, its decode steps do not all go through {FUNCTION}"
    caller = getattr(mixer, "_kernel_funcs", {}).get("causal_conv1d_forward")
    if caller is not None and "forward" in vars(caller):
        return "kernelize has replaced its causal_conv1d_forward"
    return None


def has_mixers(model: nn.Module) -> bool:
    return any(_mixers("", model))


def patch(name: str, model: nn.Module, report: PatchReport) -> None:
    unpatch(model)
    unreached = set()
    for path, mixer, source in _mixers(name, model):
        if FUNCTION in vars(mixer) and hasattr(source, "is_fast_path_available"):
            _replace(mixer, FUNCTION)  # up to transformers 5.14, Qwen3-Next binds the function in __init__
        elif reason := _why_unreached(mixer, source):
            report.left[path] = reason
            unreached.add(reason)
            continue
        else:
            if source not in _replacements:
                _replacements[source] = _replace_global(source)
            _replacements[source].mixers.add(mixer)
        taps = next(each.kernel_size[0] for each in mixer.modules() if isinstance(each, nn.Conv1d))
        if reason := _layer_refusal(taps, getattr(mixer, "activation", None)):
            report.left[path] = reason
        else:
            report.served[path] = f"each decode step's conv1d, through {source.__name__}.{FUNCTION}"
    for reason in unreached:
        warnings.warn(f"convstep leaves a mixer on its stock path: {reason}", stacklevel=3)


def unpatch(model: nn.Module) -> None:
    for _, mixer, source in _mixers("", model):
        if isinstance(own := vars(mixer).get(FUNCTION), Update):
            _restore(mixer, FUNCTION, own)
        if source in _replacements:
            _replacements[source].mixers.discard(mixer)
    for source, replacement in list(_replacements.items()):
        if not replacement.mixers:
            _restore(replacement.holder, replacement.attribute, _replacements.pop(source).update)
