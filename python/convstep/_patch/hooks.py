"""The hooks of accelerate and diffusers, which wrap an instance's `forward` to offload or cast weights."""

from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any, NamedTuple

from torch import Tensor, nn

# These bring a module its weights and its inputs for the length of a call, and look at no value.
_WEIGHT_HOOKS = {
    "accelerate.hooks.AlignDevicesHook",
    "accelerate.hooks.CpuOffload",
    "accelerate.hooks.LayerwiseCastingHook",
    "diffusers.hooks.group_offloading.GroupOffloadingHook",
    "diffusers.hooks.group_offloading.LayerExecutionTrackerHook",
    "diffusers.hooks.group_offloading.LazyPrefetchGroupOffloadingHook",
    "diffusers.hooks.layerwise_casting.LayerwiseCastingHook",
}


class Chain(NamedTuple):
    """The hooks around a module's forward, outermost first. The last one calls `holder.attribute`."""

    hooks: list[Any]
    holder: Any
    attribute: str


def chain_of(module: nn.Module) -> Chain:
    """Each hook wraps the forward in a `partial`, and keeps the former one. accelerate keeps it on the module
    as `_old_forward`, and diffusers in a link of its registry, whose list ends with the outermost.
    """
    hooks: list[Any] = []
    holder: Any = module
    attribute, attributes = "forward", module.__dict__
    links = list(getattr(attributes.get("_diffusers_hook"), "_fn_refs", ()))
    accelerate_hook = attributes.get("_hf_hook")
    while isinstance(wrapper := getattr(holder, attribute), partial):
        author = getattr(wrapper.func, "__module__", None)
        if author == "accelerate.hooks" and accelerate_hook is not None:
            is_sequence = type(accelerate_hook).__name__ == "SequentialHook"
            hooks += accelerate_hook.hooks if is_sequence else [accelerate_hook]
            holder, attribute, accelerate_hook = module, "_old_forward", None
        elif author == "diffusers.hooks.hooks" and links:
            holder = links.pop()
            hooks.append(getattr(holder.pre_forward, "__self__", None))
            attribute = "original_forward" if holder.original_forward else "forward"
        else:
            break
    return Chain(hooks, holder, attribute)


def hooks_of(module: nn.Module) -> list[Any]:
    return chain_of(module).hooks if "forward" in module.__dict__ else []


def reaches_class_forward(module: nn.Module) -> bool:
    """Whether the chain ends in the forward of the module's class, and not in someone's replacement."""
    _, holder, attribute = chain_of(module)
    return bool(getattr(holder, attribute) == MethodType(type(module).forward, module))


def only_moves_weights(module: nn.Module) -> bool:
    """Whether nothing wraps the module's forward but hooks that offload or cast."""
    names = {f"{type(hook).__module__}.{type(hook).__name__}" for hook in hooks_of(module)}
    return names <= _WEIGHT_HOOKS and reaches_class_forward(module)


def rebind(module: nn.Module) -> None:
    """After a change of class: the innermost hook still holds the bound forward of the former one."""
    _, holder, attribute = chain_of(module)
    if holder is module and attribute == "forward":
        module.__dict__.pop("forward", None)
    else:
        setattr(holder, attribute, MethodType(type(module).forward, module))


def with_weights(
    modules: tuple[nn.Module, ...], function: Callable[..., Any], *tensors: Tensor | None
) -> Any:
    """Calls `function` where the innermost forward of these nested modules would run: within their hooks."""
    hooks = [(module, hook) for module in modules for hook in hooks_of(module)]
    for module, hook in hooks:
        tensors, _ = hook.pre_forward(module, *tensors)
    result = function(*tensors)
    for module, hook in reversed(hooks):
        result = hook.post_forward(module, result)
    return result
