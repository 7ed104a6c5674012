"""For the drop-in forms, whose originals run with gradients enabled: only a backward pass is refused."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ._runtime import NO_BACKWARD


def _refuse(gradient: Tensor) -> NoReturn:
    raise RuntimeError(NO_BACKWARD)


@torch.library.custom_op("convstep::refuse_gradient", mutates_args=())
def _refuse_when_run(gradient: Tensor) -> Tensor:
    """An op, because torch.compile traces a backward pass that may never run."""
    _refuse(gradient)


@torch.library.custom_op("convstep::depend_on", mutates_args=())
def _depend_on(y: Tensor, sources: Sequence[Tensor]) -> Tensor:
    return y.clone()


def _note_sources(ctx: Any, inputs: tuple[Tensor, list[Tensor]], output: Tensor) -> None:
    ctx.sources = [(each.shape, each.dtype) for each in inputs[1]]


def _backward(ctx: Any, gradient: Tensor) -> tuple[None, list[Tensor]]:
    never = _refuse_when_run(gradient)
    return None, [never.to(dtype).expand(shape) for shape, dtype in ctx.sources]


_refuse_when_run.register_fake(lambda gradient: gradient.new_empty(()))
_depend_on.register_fake(lambda y, sources: torch.empty_like(y))
_depend_on.register_autograd(_backward, setup_context=_note_sources)


def with_backward_refused(y: Tensor, *inputs: object) -> Tensor:
    """A copy of `y` through which a backward pass raises, and so loses no gradient of `inputs` unseen."""
    sources = [each for each in inputs if isinstance(each, Tensor) and each.requires_grad]
    result: Tensor = _depend_on(y.detach(), sources)
    return result


def writable(tensor: Any) -> Any:
    """For an argument that will be overwritten. A backward pass through it raises from now on.

    Autograd would notice the write by itself. But if the tensor is one part of a split, it would then
    refuse to use the other parts even in the forward pass.
    """
    if not isinstance(tensor, Tensor) or is_dynamo_compiling() or tensor.grad_fn is None:
        return tensor
    tensor.register_hook(_refuse)
    return tensor.data
