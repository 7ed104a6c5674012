"""transformers' models, whose mixers call their conv1d through two globals of their own modeling module."""

import functools
import inspect
import sys
import uuid
import warnings
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, NamedTuple

from torch import nn

from .conv1d_seam import Prompt, StandIn, Update, layer_refusal
from .report import PatchReport

SUPPORTED = "transformers' models with a causal conv1d, such as Mamba2, Qwen3-Next, LFM2"
UPDATE, PROMPT, CALLER = "causal_conv1d_update", "causal_conv1d_fn", "causal_conv1d_forward"
"""The seam. In later releases, most mixers reach the first two through the third."""


class _Place(NamedTuple):
    """A stand-in that is now `holder.attribute`."""

    holder: Any
    attribute: str
    stand_in: StandIn


@dataclass
class _Replacement:
    """The stand-ins in one modeling module, which stay for as long as a patched mixer needs them."""

    places: list[_Place]
    mixers: "weakref.WeakSet[nn.Module]" = field(default_factory=weakref.WeakSet)


_replacements: dict[ModuleType, _Replacement] = {}


def _replace(holder: Any, attribute: str, kind: type[StandIn], patch_id: str) -> _Place:
    stand_in = vars(holder)[attribute] = kind(getattr(holder, attribute), patch_id)
    return _Place(holder, attribute, stand_in)


def _restore(holder: Any, attribute: str, stand_in: StandIn) -> None:
    stand_in.is_on = False  # if someone has wrapped it since, it must stay, and now passes every call on
    if vars(holder).get(attribute) is stand_in:
        del vars(holder)[attribute]
        if getattr(holder, attribute, None) != stand_in.stock:  # the deletion may have uncovered a method
            vars(holder)[attribute] = stand_in.stock


def _replace_globals(source: ModuleType) -> _Replacement:
    places, patch_id = [], uuid.uuid4().hex
    for name, kind in ((UPDATE, Update), (PROMPT, Prompt)):
        # With the `kernels` package the global is an nn.Module, which unpickling a mixer needs to find there.
        function = getattr(source, name)
        holder, attribute = (function, "forward") if isinstance(function, nn.Module) else (source, name)
        places.append(_replace(holder, attribute, kind, patch_id))
    return _Replacement(places)


@functools.cache
def calls_the_seam(kind: type) -> bool:
    """Whether one of the class's own methods names a function of the seam."""
    methods = (inspect.unwrap(each) for each in vars(kind).values() if inspect.isfunction(each))
    codes = (each.__code__ for each in methods if inspect.isfunction(each))
    return any(name in code.co_names for code in codes for name in (UPDATE, PROMPT, CALLER))


def _mixers(name: str, model: nn.Module) -> Iterator[tuple[str, nn.Module, ModuleType]]:
    for path, module in model.named_modules(prefix=name):
        for kind in type(module).__mro__:
            if kind.__module__.startswith("transformers.") and calls_the_seam(kind):
                yield path, module, sys.modules[kind.__module__]
                break


def _why_unreached(mixer: nn.Module, source: ModuleType) -> str | None:
    """Why replacements of the globals would not be called."""
    has_both = all(callable(getattr(source, name, None)) for name in (UPDATE, PROMPT))
    if hasattr(source, "is_fast_path_available") or not has_both:
        version = sys.modules["transformers"].__version__
        return f"in transformers {version}, its decode steps do not all go through {UPDATE}"
    caller = getattr(mixer, "_kernel_funcs", {}).get(CALLER)
    if caller is not None and "forward" in vars(caller):
        # Where kernelize finds no kernel, it binds the class's own method.
        own = getattr(type(caller), "forward", None)
        if own is None or getattr(caller.forward, "__func__", None) is not own:
            return f"kernelize has replaced its {CALLER}"
    return None


def _why_left(mixer: nn.Module) -> str | None:
    """Why the stand-ins will pass this mixer's calls on."""
    for each in mixer.modules():
        if isinstance(each, nn.Conv1d):
            return layer_refusal(each.kernel_size[0], getattr(mixer, "activation", None), each.dilation[0])
    return None


def has_mixers(model: nn.Module) -> bool:
    return any(_mixers("", model))


def patch(name: str, model: nn.Module, report: PatchReport) -> None:
    unpatch(model)
    unreached, patch_id = set(), uuid.uuid4().hex
    for path, mixer, source in _mixers(name, model):
        service = f"each decode step's conv1d, through {source.__name__}.{UPDATE}"
        if vars(mixer).get(UPDATE) and hasattr(source, "is_fast_path_available"):
            _replace(mixer, UPDATE, Update, patch_id)  # up to transformers 5.14, some bind it in __init__
        elif reason := _why_unreached(mixer, source):
            report.left[path] = reason
            unreached.add(reason)
            continue
        else:
            if source not in _replacements:
                _replacements[source] = _replace_globals(source)
            _replacements[source].mixers.add(mixer)
            service += f", and each prompt's, through {PROMPT}"
        if reason := _why_left(mixer):
            report.left[path] = reason
        else:
            report.served[path] = service
    for reason in unreached:
        warnings.warn(f"convstep leaves a mixer on its stock path: {reason}", stacklevel=3)


def unpatch(model: nn.Module) -> None:
    for _, mixer, source in _mixers("", model):
        if isinstance(own := vars(mixer).get(UPDATE), Update):
            _restore(mixer, UPDATE, own)
        if source in _replacements:
            _replacements[source].mixers.discard(mixer)
    for source, replacement in list(_replacements.items()):
        if not replacement.mixers:
            for place in _replacements.pop(source).places:
                _restore(*place)
