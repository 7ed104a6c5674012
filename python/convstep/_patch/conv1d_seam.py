"""Stand-ins for the two conv1d functions that each of transformers' modeling modules defines for itself."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._conv1d import ACTIVATIONS, causal_conv1d_fn, causal_conv1d_update
from .._runtime import needs_gradient
from . import operands
from .report import warn_once

MAX_TAPS = 8


def layer_refusal(taps: int, activation: object, dilation: int = 1) -> str | None:
    if dilation != 1:
        return "its convolution is dilated"
    if not 2 <= taps <= MAX_TAPS:
        return f"its convolution has {taps} taps, not 2 to {MAX_TAPS}"
    return None if activation in ACTIVATIONS else f"its activation is {activation}, not SiLU"


def _tensor_refusal(x: Tensor, *others: Tensor | None) -> str | None:
    tensors = [each for each in (x, *others) if each is not None]
    if needs_gradient(*tensors):
        return operands.NEEDS_GRADIENTS
    for each in tensors:
        if not operands.is_ordinary(each) or each.dtype not in operands.FLOAT_TYPES:
            return f"it has a {type(each).__name__} of {each.dtype}"
    return operands.input_refusal(x)


class StandIn:
    """Takes the place of `stock`, and passes on to it what convstep cannot serve."""

    def __init__(self, stock: Callable[..., Tensor], patch_id: str) -> None:
        self.stock, self.patch_id, self.is_on = stock, patch_id, True


class Update(StandIn):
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
            reason = (
                f"it has the argument {next(iter(others))}"
                if others
                else _tensor_refusal(*call[:4]) or layer_refusal(weight.shape[1], activation)
            )
            if reason is None:
                return causal_conv1d_update(*call)
            warn_once(self.patch_id, reason)
        return self.stock(*call, **others)


class Prompt(StandIn):
    """A model hands this function all its own keywords, such as `position_ids`, and it ignores most."""

    # With packed sequences, what stock does depends on the release and on other packages: it keeps them
    # apart, ignores them or raises. The rest are options of the causal-conv1d package, which it may call.
    OPTIONS = ("seq_idx", "cu_seqlens", "initial_states", "return_final_states", "final_states_out")

    def __init__(self, stock: Callable[..., Tensor], patch_id: str) -> None:
        super().__init__(stock, patch_id)
        self.options = (*self.OPTIONS, *inspect.signature(stock).parameters)

    def _option_refusal(self, keywords: dict[str, Any]) -> str | None:
        for name, value in keywords.items():
            if name in self.options and name != "dilation" and value is not None and value is not False:
                return f"it has the argument {name}"
        return None

    def __call__(
        self,
        hidden_states: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
        *more: Any,
        **keywords: Any,
    ) -> Tensor:
        if self.is_on:
            reason = (
                ("it has more than four positional arguments" if more else self._option_refusal(keywords))
                or _tensor_refusal(hidden_states, weight, bias)
                or layer_refusal(weight.shape[1], activation, keywords.get("dilation", 1))
            )
            if reason is None:
                y: Tensor = causal_conv1d_fn(hidden_states, weight, bias, activation=activation)
                return y
            warn_once(self.patch_id, reason)
        if more:
            return self.stock(hidden_states, weight, bias, activation, *more, **keywords)
        # By keyword, since the fourth parameter of the causal-conv1d package's function is another.
        return self.stock(hidden_states, weight, bias, activation=activation, **keywords)
