"""An adapter restates its library's forwards, so it must be shown to agree with the installed version."""

import inspect
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import nn

from .descriptions import Family
from .guard import is_original

_TOLERANCE = 0.05  # bf16's rounding stays below this
_passed: set[str] = set()


def _argument_names(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)[1:]


def _fill(vae: nn.Module, dtype: torch.dtype) -> None:
    """Gives it the same random weights each time, which bf16 holds exactly. The global seed is left alone.

    They go straight into `_parameters`, as `accelerate.init_empty_weights` intercepts the usual way.
    """
    generator = torch.Generator().manual_seed(0)
    for module in vae.modules():
        for name, old in list(module.named_parameters(recurse=False)):
            values = torch.rand(old.shape, generator=generator, dtype=torch.float32) * 2 - 1
            is_gain = name == "gamma" or (name == "weight" and old.dim() == 1)
            values = 1 + values / 2 if is_gain else values / max(old[0].numel(), 16) ** 0.5
            module._parameters[name] = nn.Parameter(values.bfloat16().to(dtype))


@torch.no_grad()
def _error(autoencoder: type[Any], config: dict[str, Any], patch: Callable[[nn.Module], None]) -> float:
    """Of a tiny patched bf16 model against its stock fp32 self, over a few chunks."""
    with torch.device("meta"):
        vae = autoencoder(**config).eval()
    generator = torch.Generator().manual_seed(0)
    latents = torch.randn(1, 4, 3, 2, 2, generator=generator, dtype=torch.bfloat16)
    _fill(vae, torch.float32)
    want = vae.decode(latents.float()).sample
    _fill(vae, torch.bfloat16)
    patch(vae)
    return float((vae.decode(latents).sample - want).norm() / want.norm())


def _disagreement(family: Family, patch: Callable[[nn.Module], None]) -> str | None:
    source = sys.modules[family.source]
    for name, rule in family.rules.items():
        kind = getattr(source, name, None) or getattr(nn, name)
        theirs = _argument_names(kind.forward)
        if is_original(kind.forward, kind) and theirs != _argument_names(rule.forward)[: len(theirs)]:
            return f"{name} takes the arguments {', '.join(theirs)}"
    autoencoder = getattr(source, family.autoencoder)
    options = _argument_names(autoencoder.__init__)
    for index, config in enumerate(family.trials):
        # A later configuration may use options that an older library lacks.
        is_too_new = index > 0 and not config.keys() <= set(options)
        if not is_too_new and not (error := _error(autoencoder, config, patch)) < _TOLERANCE:
            return f"a trial decode differs from stock by {error:.0%}"
    return None


def failure(family: Family, patch: Callable[[nn.Module], None]) -> str | None:
    """Why the family's adapter cannot be used. `patch` applies it to a model."""
    if family.autoencoder in _passed:
        return None
    # A new thread is free of the caller's autocast, default device, inference mode and tensor modes.
    with ThreadPoolExecutor(1) as pool:
        try:
            reason = pool.submit(_disagreement, family, patch).result()
        except Exception as error:
            reason = f"a trial decode raised {error!r}"
    if reason is None:
        _passed.add(family.autoencoder)
        return None
    library = sys.modules[family.source.partition(".")[0]]
    return f"{library.__name__} {library.__version__} has changed {family.autoencoder}: {reason}"
