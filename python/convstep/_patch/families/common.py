"""What the report calls the modules that most families have, and the rule for PyTorch's 1 x 1 x 1 layer."""

from torch import Tensor

from .. import descriptions as describe
from .. import executor
from ..descriptions import Conv, Rule

BLOCK = "a block of stock layers, fused"
ENCODER = "an encoder of stock layers, channels-last"
DECODER = "a decoder of stock layers, channels-last"
UPSAMPLING = "an upsampling, channels-last"
DOWNSAMPLING = "a downsampling, channels-last"
SHORTCUT = "a shortcut around a resampling, channels-last"


def _pointwise_forward(conv: Conv, input: Tensor) -> Tensor:
    return executor.project(conv.module, input)


POINTWISE = Rule(
    "a 1x1x1 convolution, channels-last", describe.pointwise, _pointwise_forward, needs_coder=True
)
