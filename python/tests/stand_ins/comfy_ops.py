"""Convolutions that cast their weights, look for an interrupt and take `autopad`, as ComfyUI's do."""

from torch import nn


class InterruptProcessingException(Exception):
    pass


def poll():
    """Tests replace this."""


def cast(module, x):
    weight = module.weight.to(x)
    for function in module.weight_function:
        weight = function(weight)
    return weight, module.bias.to(x)


class Conv2d(nn.Conv2d):
    weight_function = ()

    def forward_comfy_cast_weights(self, input):
        return self._conv_forward(input, *cast(self, input))

    def forward(self, *arguments):
        poll()
        return self.forward_comfy_cast_weights(*arguments)


class Conv3d(nn.Conv3d):
    weight_function = ()

    def _conv_forward(self, input, weight, bias, autopad=None):
        taps = input.shape[2] if autopad == "causal_zero" else weight.shape[2]
        return super()._conv_forward(input, weight[:, :, -taps:], bias)

    def forward_comfy_cast_weights(self, input, autopad=None):
        return self._conv_forward(input, *cast(self, input), autopad=autopad)

    def forward(self, *arguments, **keywords):
        poll()
        return self.forward_comfy_cast_weights(*arguments, **keywords)
