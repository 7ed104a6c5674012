"""Overriding methods of one instance, by giving it a subclass of the same name.

Nothing that is stored on the module refers to a module. So it is freed as soon as a stock one would be, and a
copy of it, however made, computes with its own weights.
"""

import copyreg
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import nn
from torch.nn.utils import parametrize

from . import hooks

if TYPE_CHECKING:
    from .descriptions import Rule


class Patch(NamedTuple):
    """What a patched module carries."""

    methods: dict[str, Callable[..., Any]]
    """By the name that it overrides. Each takes the module, the stock method, and the call's arguments."""
    rule: "Rule | None"
    math: str
    id: str


def patch_of(module: nn.Module) -> Patch | None:
    return getattr(module, "_convstep", None)


def _override(stock: type[Any], name: str) -> Callable[..., Any]:
    def method(self: Any, *arguments: Any, **keywords: Any) -> Any:
        # Both are looked up at each call. A wrapper may hold this function long after `unpatch`, and the
        # stock class may be monkeypatched at any time.
        patch, stock_method = patch_of(self), getattr(stock, name)
        if patch is None or name not in patch.methods:
            return stock_method(self, *arguments, **keywords)
        return patch.methods[name](self, stock_method, *arguments, **keywords)

    # torch.compile limits the recompilations of each code object, so no two overrides share one.
    method.__code__ = method.__code__.replace()
    return functools.update_wrapper(method, getattr(stock, name), updated=())


def is_override(function: object) -> bool:
    return getattr(function, "__globals__", None) is globals()


def _metaclass(stock: type[Any]) -> Any:
    """Makes a whole model's subclass equal to `stock`: diffusers' `from_pipe` drops a VAE of another type.

    A layer's subclass stays distinct, since the guard and torch.compile keep sets and caches of types.
    """
    if not hasattr(stock, "from_pretrained"):
        return type

    def equals(kind: type[Any], other: object) -> bool:
        return kind is other or (other is stock and "_convstep_stock" in vars(kind))

    return type("Alias", (type(stock),), {"__eq__": equals, "__hash__": lambda _: hash(stock)})


@functools.cache
def _subclass(stock: type[Any], names: tuple[str, ...]) -> type[Any]:
    def reduce(self: Any, protocol: int) -> Any:
        """pickle finds a class by its name, which leads to the stock one."""
        recipe = stock.__reduce_ex__(self, max(protocol, 2))  # type: ignore[call-arg]
        is_default = recipe[:2] == (copyreg.__newobj__, (subclass,))  # type: ignore[attr-defined]
        return (_new_instance, (stock, names), *recipe[2:]) if is_default else recipe

    namespace = {name: _override(stock, name) for name in names}
    identity = {"__module__": stock.__module__, "__qualname__": stock.__qualname__, "__doc__": stock.__doc__}
    subclass: type[Any] = _metaclass(stock)(
        stock.__name__, (stock,), {**namespace, **identity, "__reduce_ex__": reduce, "_convstep_stock": stock}
    )
    return subclass


def _new_instance(stock: Any, names: tuple[str, ...]) -> Any:
    return object.__new__(_subclass(stock, names))


def stock_class(module: nn.Module) -> Any:
    kind = parametrize.type_before_parametrizations(module)
    return vars(kind).get("_convstep_stock", kind)


def written_classes(module: nn.Module) -> list[type[Any]]:
    """The module's classes in the order of inheritance, less the subclasses that convstep has made."""
    return [kind for kind in stock_class(module).__mro__ if "_convstep_stock" not in vars(kind)]


def _set_class(module: nn.Module, kind: type[Any]) -> None:
    if parametrize.is_parametrized(module):  # PyTorch expects its own subclass to be the outermost
        kind = type(type(module).__name__, (kind,), dict(vars(type(module))))
    was_bound = hooks.reaches_class_forward(module)
    module.__class__ = kind
    if was_bound:
        hooks.rebind(module)


def install(module: nn.Module, patch: Patch) -> None:
    stock = stock_class(module)
    if names := tuple(name for name in patch.methods if not is_override(getattr(stock, name))):
        _set_class(module, _subclass(stock, names))
    vars(module)["_convstep"] = patch


def remove(module: nn.Module) -> None:
    """Where someone has since derived a class from ours, ours stays, and passes every call on."""
    if vars(module).pop("_convstep", None) is not None:
        _set_class(module, stock_class(module))
