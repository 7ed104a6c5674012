"""One call that moves a stock model's convolutions into convstep. No framework is imported here."""

from torch import nn

from .._conv3d import MATH
from .._runtime import choose
from . import language_models, video_decoders
from .report import PatchReport

__all__ = ["PatchReport", "patch", "unpatch"]


def _expect_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, expected a torch.nn.Module, such as pipe.vae")


def patch(model: nn.Module, *, math: str = "exact") -> PatchReport:
    """Serves a transformers model's decode steps, or a diffusers VAE's decoder, with convstep.

    Patching a model again replaces its patch. `math` is passed to each conv3d step.
    """
    choose("math", math, MATH)
    _expect_module(model)
    report = video_decoders.patch(model, math) or language_models.patch(model)
    if report is None:
        supported = ", ".join([*language_models.FAMILIES.values(), *video_decoders.FAMILIES])
        raise ValueError(
            f"{type(model).__name__} has nothing that convstep can patch. It supports {supported}"
        )
    return report


def unpatch(model: nn.Module) -> None:
    """Undoes `patch`. A model that is not patched is left as it is."""
    _expect_module(model)
    video_decoders.unpatch(model)
    language_models.unpatch(model)
