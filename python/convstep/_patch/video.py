"""Which modules get which tier, and what the report says of them."""

import sys
import uuid
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import nn

from . import autoencoders, comfy_ops, fused, guard, hooks, plain, subclass, trial, wan_copies
from .descriptions import Family, Method, Rule
from .families import FAMILIES, minimax_h3, wan_comfyui
from .report import TRIAL_ID, PatchReport

_AUTOENCODERS = {(each.source, each.autoencoder): each for each in FAMILIES}
_RuleFinder = Callable[[nn.Module], Rule | None]


def _library_class(module: nn.Module) -> type[Any]:
    """The module's class, or the one that a user's subclass derives from. For a copy, the original."""
    kind = next(
        each for each in subclass.written_classes(module) if each.__module__.startswith(guard.LIBRARIES)
    )
    return minimax_h3.original_of(kind) or kind


def _rule_for(family: Family, module: nn.Module) -> Rule | None:
    kind = _library_class(module)
    is_known = any(kind is getattr(each, kind.__name__, None) for each in (sys.modules[family.source], nn))
    return family.rules.get(kind.__name__) if is_known else None


@dataclass
class _Walk:
    """One patch on its way through a model."""

    math: str
    report: PatchReport
    failures: dict[object, str | None] = field(default_factory=dict)
    """The trial's result for each family, and each copy of Wan's coders, that has been met."""
    tried_methods: tuple[Method, ...] | None = None
    """In a trial's walk, the only ones to install."""
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    seen: set[nn.Module] = field(default_factory=set)

    def visit(self, name: str, module: nn.Module, find_rule: _RuleFinder | None = None) -> None:
        """`find_rule` is set within a family's roots. Children go first: a parent's rule asks for theirs."""
        if module in self.seen:
            return
        self.seen.add(module)
        kind = _library_class(module)
        for each in FAMILIES:
            if kind.__module__ == each.source and kind.__name__ in each.roots:
                passes = self._passes_trial(name, each.autoencoder, partial(trial.failure, each))
                find_rule = partial(_rule_for, each) if passes else None
        if (coder := wan_copies.coder_class(module)) is not None:
            passes = self._passes_trial(name, coder, partial(wan_copies.failure, coder))
            find_rule = wan_copies.rule_finder(module) if passes else None
        for child_name, child in module.named_children():
            self.visit(f"{name}.{child_name}".lstrip("."), child, find_rule)
        if family := _AUTOENCODERS.get((kind.__module__, kind.__name__)):
            self._install_on_autoencoder(module, self._methods(name, family))
        elif wan_copies.is_autoencoder(module):
            self._install_on_autoencoder(module, autoencoders.WAN_METHODS)
        else:
            self._serve(name, module, find_rule and find_rule(module))

    def _passes_trial(self, name: str, subject: object, run_trial: Callable[..., str | None]) -> bool:
        if subject not in self.failures:
            failure = self.failures[subject] = run_trial(_trial_patch(subject))
            if failure is not None:
                warnings.warn(
                    f"convstep fuses nothing, and serves only the convolutions: {failure}", stacklevel=2
                )
        if (failure := self.failures[subject]) is not None:
            self.report.left[name] = failure
        return failure is None

    def _methods(self, name: str, family: Family) -> dict[str, Callable[..., Any]]:
        """Of its autoencoder, whose coders have been visited."""
        methods = dict(autoencoders.DIFFUSERS_METHODS)
        if self.failures.get(family.autoencoder, "untried") is None:
            for each in family.methods:
                if self._agrees(family, each):
                    methods[each.name] = partial(autoencoders.serving, each.serve, methods[each.name])
                else:
                    self.report.left[f"{name}.{each.name}".lstrip(".")] = (
                        "this diffusers has changed or lacks it"
                    )
        return methods

    def _agrees(self, family: Family, method: Method) -> bool:
        if self.tried_methods is not None:
            return method in self.tried_methods
        return trial.agrees(family, method, _trial_patch(family.autoencoder, method))

    def _install(
        self, module: nn.Module, methods: dict[str, Callable[..., Any]], rule: Rule | None = None
    ) -> None:
        if methods:
            subclass.install(module, subclass.Patch(methods, rule, self.math, self.id))

    def _install_on_autoencoder(self, vae: nn.Module, methods: Mapping[str, Callable[..., Any]]) -> None:
        self._install(vae, {name: method for name, method in methods.items() if hasattr(type(vae), name)})

    def _serve(self, name: str, module: nn.Module, rule: Rule | None) -> None:
        methods: dict[str, Callable[..., Any]] = {}
        served = left = None
        if isinstance(module, nn.Conv3d) and (left := plain.why_left(module)) is None:
            methods["_conv_forward"], served = plain.conv_forward, plain.WHAT
        if rule is not None and comfy_ops.base_of(module) is not None:
            methods["_conv_forward"] = wan_comfyui.conv_forward
        if rule is not None and rule.describe(module) is not None:
            # The guard decides at each call, so the module is fused as soon as the obstacle is gone.
            methods["forward"] = fused.forward
            left = guard.obstacle(module) if hooks.reaches_class_forward(module) else "its forward is wrapped"
            served = rule.what if left is None else served
        elif rule is not None and module._modules and not rule.needs_coder:
            left = f"not {rule.what}"
        self._install(module, methods, rule if "forward" in methods else None)
        if served is not None:
            self.report.served[name] = served
        elif left is not None:
            self.report.left[name] = left


def _trial_patch(subject: object, *methods: Method) -> Callable[[nn.Module], None]:
    """A trial patches its own models, with walks that take the subject to have passed."""
    return lambda model: _Walk("exact", PatchReport(""), {subject: None}, methods, TRIAL_ID).visit("", model)


def has_convolutions(model: nn.Module) -> bool:
    return any(map(plain.fits, model.modules()))


def patch(name: str, model: nn.Module, math: str, report: PatchReport) -> None:
    unpatch(model)
    _Walk(math, report).visit(name, model)


def unpatch(model: nn.Module) -> None:
    for module in model.modules():
        subclass.remove(module)
