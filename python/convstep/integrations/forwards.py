"""Replacing one instance's `forward`, beneath any offloading hook that wraps it."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn


@dataclass
class Served:
    """Stands in for a module's forward, and passes itself on to `function`."""

    module: Any
    function: Callable[..., Any]
    math: str
    warned: set[str]
    """Shared by a model's modules, which give each warning once between them."""

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.function(self, *arguments, **keywords)

    def warn(self, message: str) -> None:
        if message not in self.warned:
            self.warned.add(message)
            warnings.warn(message, stacklevel=2)

    def stock(self, *arguments: Any, **keywords: Any) -> Any:
        return type(self.module).forward(self.module, *arguments, **keywords)


def _innermost(module: nn.Module) -> tuple[Any, str]:
    """Where the forward is kept that accelerate's and diffusers' hooks call in the end."""
    links = getattr(getattr(module, "_diffusers_hook", None), "_fn_refs", None)
    if links:
        return links[0], "original_forward" if links[0].original_forward else "forward"
    return module, "_old_forward" if hasattr(module, "_hf_hook") else "forward"


def has_class_forward(module: nn.Module) -> bool:
    return getattr(getattr(*_innermost(module)), "__func__", None) is type(module).forward


def is_served(module: nn.Module) -> bool:
    return isinstance(getattr(*_innermost(module)), Served)


def install(served: Served) -> None:
    setattr(*_innermost(served.module), served)


def remove(module: nn.Module) -> None:
    if not is_served(module):
        return
    holder, name = _innermost(module)
    if holder is module and name == "forward":
        del module.forward
    else:
        setattr(holder, name, type(module).forward.__get__(module))
