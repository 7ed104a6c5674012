"""The terms in which an adapter says what its family's layers, blocks and coders are.

A *coder* is an encoder or a decoder. A description is made from the modules as they are now, and lasts no
longer than an encode or a decode. It names modules and never their weights, which an offloaded module has
only while it runs. Each has a `dtype`: that of its filters, or None if it has none.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .hooks import hooks_of
from .operands import FLOAT_TYPES, is_ordinary
from .subclass import patch_of
from .tracing import runs_while_tracing

_GAIN_TYPES = (*FLOAT_TYPES, torch.float64)  # a model may be patched in fp64, and cast afterwards
_BORDER = (1, 1, 1, 1, 0, 0)  # what an nn.Conv3d reads in place of `padding`, unless it pads with zeros


class Rule(NamedTuple):
    """How the modules of one class are served."""

    what: str
    """What such a module is, for the report and for warnings."""
    describe: Callable[[Any], Any]
    """Gives a module's description, or None if it is not `what`."""
    forward: Callable[..., Any] | None
    """The class's calling convention. It takes the description in place of `self`, then the class's own
    arguments, and calls the executor. It returns NotImplemented to leave a call to the stock forward.
    None is for a `Coder`."""
    rank: int = 5
    """Of the input, which is the first argument."""
    needs_coder: bool = False
    """Whether it applies only within a sealed coder, since its result differs from stock's in layout.
    Anywhere else the module runs stock, and that is no cause for a warning."""


class Trial(NamedTuple):
    """A tiny model on which a family's rules are compared with the stock code."""

    config: dict[str, Any]
    calls: dict[str, list[tuple[int, ...]]]
    """The shapes of the arguments, by method."""
    model: str | None = None
    """The class, if it is not the family's autoencoder."""


class Family(NamedTuple):
    """All that an adapter file gives. Classes are named, so that no framework is imported."""

    source: str
    """The Python module that defines or imports the classes."""
    autoencoder: str
    roots: tuple[str, ...]
    """The classes in which the rules hold: the two coders, or a layer if nothing else has a rule."""
    rules: dict[str, Rule]
    """By class."""
    trials: list[Trial]


class Conv(NamedTuple):
    """A convolution of stride 1, with the padding that its callers would have added."""

    module: Any
    """Has the weight and the bias."""
    dtype: torch.dtype | None
    """None if the weight is cast to the input's type at each call."""
    history: str
    padding: str
    entered: tuple[nn.Module, ...]
    """The modules that stock would call on its way to the weights. The executor runs their hooks."""
    is_centred: bool = False
    """In time: the history's padding is split between the two ends of the clip."""


class Padded(NamedTuple):
    """A convolution that stays PyTorch's, after a padding that repeats the edges."""

    module: Any
    """Has it as `conv`."""
    sides: tuple[int, ...]
    """As F.pad takes them."""
    dtype: None = None


class Resampler(NamedTuple):
    """A module that trades pixels for channels, or changes their number. Its rule knows how."""

    module: Any
    conv: Any = None
    """The description of its convolution, if the rule runs that itself."""
    dtype: torch.dtype | None = None


class PixelNorm(NamedTuple):
    """The norm of `norm_silu`, without the SiLU."""

    module: Any
    entered: tuple[nn.Module, ...] = ()
    epsilon: float | None = None
    """With one, the norm has no gain. Without, the module has `gamma`."""
    dtype: None = None


class GroupNorm(NamedTuple):
    """The norm of `group_norm_silu`, without the SiLU."""

    module: Any
    """An nn.GroupNorm."""
    entered: tuple[nn.Module, ...] = ()
    per_frame: bool = False
    owner: Any = None
    """The family's own norm, of which this is a part."""
    dtype: None = None


Norm = PixelNorm | GroupNorm


class Stage(NamedTuple):
    """A norm, an activation and a convolution."""

    norm: Callable[[Tensor], Tensor]
    activation: nn.Module
    fused_norm: Norm | None
    """Set if the two above can be one pass."""
    dropout: nn.Module | None
    conv: Conv


class Block(NamedTuple):
    """Stages in a row, to whose result the input is added, through `shortcut` if there is one."""

    stages: list[Stage]
    shortcut: Callable[[Tensor], Tensor] | None
    dtype: torch.dtype | None
    module: Any = None
    """For a rule that reads the block's own parameters."""


class Decoder(NamedTuple):
    """A convolution, a body whose modules serve themselves, and a last stage. Channels-last within."""

    module: Any
    first: Conv
    last: Stage
    dtype: torch.dtype | None


class Coder(NamedTuple):
    """Runs its own forward, while its modules serve themselves and keep tensors channels-last."""

    module: Any
    last: Any
    """The convolution whose layout the stock result has. None if the forward itself sets the layout."""
    dtype: torch.dtype | None


def compute_type(module: nn.Module, name: str) -> torch.dtype | None:
    """A parameter's type while its module runs. None if it is parametrized, or is a tensor subclass."""
    parameter = module._parameters.get(name)
    if parameter is None or not is_ordinary(parameter):
        return None
    casts = [hook.compute_dtype for hook in hooks_of(module) if hasattr(hook, "compute_dtype")]
    return casts[-1] if casts else parameter.dtype


def conv(
    module: Any,
    kernel: tuple[int, ...],
    *,
    own_padding: tuple[int, ...] = (0, 0, 0),
    own_mode: str = "zeros",
    stride: int = 1,
    history: str = "zeros",
    padding: str = "zeros",
) -> Conv | None:
    """Describes an nn.Conv2d or nn.Conv3d, if it has this filter and itself pads by `own_padding`."""
    dtype, ones = compute_type(module, "weight"), (1,) * len(kernel)
    if dtype is None or module.weight.shape[2:] != kernel:
        return None
    # A parametrized bias is missing from `_parameters`, where an absent one is None.
    is_unbiased = "bias" in module._parameters and module.bias is None
    if not is_unbiased and compute_type(module, "bias") != dtype:
        return None
    settings = (module.stride, module.dilation, module.groups, module.padding, module.padding_mode)
    if settings != ((stride,) * len(kernel), ones, 1, own_padding, own_mode):
        return None
    return Conv(module, dtype, history, padding, ())


@runs_while_tracing
def _forward_name(kind: type[nn.Module]) -> str:
    """Such as "Conv3d.forward", which the patch's override is called too."""
    return kind.forward.__qualname__


def within(outer: nn.Module, inner: Conv) -> Conv:
    """The convolution as the caller of `outer` sees it."""
    module, dtype, history, padding, entered, is_centred = inner
    return Conv(module, dtype, history, padding, (outer, *entered), is_centred)


def inner_conv(
    module: Any,
    *,
    history: str,
    padding: str,
    pads_frames: bool = False,
    forward: str = "Conv3d.forward",
) -> Conv | None:
    """Describes the 3 x 3 x 3 nn.Conv3d that a padding module calls.

    It adds the `padding` itself if it `pads_frames`. `forward` is the method that it must have.
    """
    if _forward_name(type(module)) != forward or patch_of(module) is None:
        return None
    own_padding, own_mode = ((0, 1, 1), padding) if pads_frames else ((0, 0, 0), "zeros")
    if padding == "circular" or (
        own_mode != "zeros" and tuple(module._reversed_padding_repeated_twice) != _BORDER
    ):
        return None
    found = conv(module, (3, 3, 3), own_padding=own_padding, own_mode=own_mode)
    return None if found is None else Conv(module, found.dtype, history, padding, (module,))


def padded(module: Any, sides: tuple[int, ...]) -> Padded | None:
    """Describes a padding module whose convolution is not for convstep, being strided or 1 x 1 x 1."""
    inner = module.conv
    if not isinstance(inner, nn.Conv3d) or (inner.kernel_size, inner.stride) == ((3, 3, 3), (1, 1, 1)):
        return None
    return Padded(module, tuple(sides)) if len(sides) == 6 and min(sides) >= 0 else None


def halving(module: Any) -> Conv | None:
    """Describes an unpadded 3 x 3 nn.Conv2d of stride 2, as its parent sees it."""
    if type(module).forward is not nn.Conv2d.forward:
        return None
    found = conv(module, (3, 3), own_padding=(0, 0), stride=2)
    return None if found is None else within(module, found)


def pointwise(module: Any) -> Conv | None:
    return conv(module, (1, 1, 1))


def pixel_norm(module: Any) -> PixelNorm | None:
    """Describes the norm that Wan introduced, and that other families copy down to its attributes."""
    if compute_type(module, "gamma") not in _GAIN_TYPES or module.gamma.shape[1:] != (1, 1, 1):
        return None
    is_unbiased = not isinstance(module.bias, Tensor) and module.bias in (0, None)
    is_scaled = not isinstance(module.scale, Tensor) and module.scale == module.gamma.shape[0] ** 0.5
    return PixelNorm(module) if module.channel_first and is_unbiased and is_scaled else None


def group_norm(module: Any) -> GroupNorm | None:
    if _forward_name(type(module)) != "GroupNorm.forward":
        return None
    for name in ("weight", "bias"):
        is_absent = name in module._parameters and getattr(module, name) is None
        if not is_absent and compute_type(module, name) not in _GAIN_TYPES:
            return None
    return GroupNorm(module)


def inner_group_norm(module: Any, *, per_frame: bool) -> GroupNorm | None:
    """Describes a family's own norm by the nn.GroupNorm that it calls, `norm_layer`."""
    inner = module.norm_layer
    return None if group_norm(inner) is None else GroupNorm(inner, (inner,), per_frame, module)


def described(child: nn.Module) -> Any:
    """A child by its own rule."""
    patch = patch_of(child)
    return None if patch is None or patch.rule is None else patch.rule.describe(child)


def child_conv(child: nn.Module) -> Conv | None:
    found = described(child)
    if not isinstance(found, Conv) or found.module.weight.shape[2:] != (3, 3, 3):
        return None
    return within(child, found)


def _child_norm(child: nn.Module) -> Norm | None:
    found = described(child)
    if isinstance(found, PixelNorm):
        return PixelNorm(found.module, (child, *found.entered), found.epsilon)
    if isinstance(found, GroupNorm):
        return GroupNorm(found.module, (child, *found.entered), found.per_frame, found.owner)
    return None


def stage(
    norm: nn.Module, activation: nn.Module, convolution: nn.Module, dropout: nn.Module | None = None
) -> Stage | None:
    """Describes a parent's children, each by its own rule. Only the convolution must have one."""
    found = child_conv(convolution)
    if found is None:
        return None
    is_silu = type(activation) is nn.SiLU and not hooks_of(activation)
    fused_norm = _child_norm(norm) if is_silu else None
    if type(dropout) is nn.Dropout and not hooks_of(dropout):
        dropout = None  # the guard has seen that it is off
    return Stage(norm, activation, fused_norm, dropout, found)


def block(first: Stage | None, second: Stage | None, shortcut: nn.Module | None) -> Block | None:
    if first is None or second is None or first.conv.dtype != second.conv.dtype:
        return None
    # The executor runs the shortcut out of turn and does not broadcast its result. Other modules could tell.
    if shortcut is not None and not isinstance(getattr(shortcut, "conv", shortcut), (nn.Identity, nn.Conv3d)):
        return None
    return Block([first, second], shortcut, first.conv.dtype)


def resnet(module: Any, dropout: nn.Module | None, shortcut: nn.Module | None) -> Block | None:
    """Describes a block whose children have diffusers' usual names."""
    return block(
        stage(module.norm1, module.nonlinearity, module.conv1),
        stage(module.norm2, module.nonlinearity, module.conv2, dropout),
        shortcut,
    )


def has_fused_norms(block: Block) -> bool:
    return all(each.fused_norm is not None for each in block.stages)


def decoder(module: nn.Module, first: nn.Module, last: Stage | None) -> Decoder | None:
    found = child_conv(first)
    if found is None or last is None or found.dtype != last.conv.dtype:
        return None
    return Decoder(module, found, last, found.dtype)


def resampler(module: Any) -> Resampler | None:
    """Describes a module that moves the pixels before or after its 3 x 3 x 3 convolution, `conv`."""
    found = child_conv(module.conv)
    return None if found is None else Resampler(module, found, found.dtype)


def coder(module: nn.Module, first: nn.Module, last: nn.Module | None) -> Coder | None:
    """`first` and `last` are its outermost layers, or the modules that pad for them."""
    dtype, last = compute_type(getattr(first, "conv", first), "weight"), getattr(last, "conv", last)
    return (
        Coder(module, last, dtype)
        if dtype is not None and (last is None or isinstance(last, nn.Conv3d))
        else None
    )
