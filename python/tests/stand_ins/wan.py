"""A small autoencoder with the class names, attributes and caches of Wan's own."""

import torch
import torch.nn.functional as F
from torch import nn

ops = globals().get("ops", nn)


class CausalConv3d(ops.Conv3d):
    def __init__(self, inputs, outputs, size):
        super().__init__(inputs, outputs, size)
        self._padding = (1, 1, 1, 1, 2, 0) if size == 3 else (0,) * 6

    def forward(self, x, cache_x=None):
        stream = x if cache_x is None else torch.cat([cache_x, x], 2)
        missing = self._padding[4] + x.shape[2] - stream.shape[2]
        return super().forward(F.pad(stream, (*self._padding[:4], missing, 0)))


class RMS_norm(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(channels, 1, 1, 1))
        self.channel_first, self.scale, self.bias = True, channels**0.5, 0.0

    def forward(self, x):
        return self.scale * self.gamma * F.normalize(x)


class ResidualBlock(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        first = [RMS_norm(inputs), nn.SiLU(), CausalConv3d(inputs, outputs, 3)]
        second = [RMS_norm(outputs), nn.SiLU(), nn.Dropout(0), CausalConv3d(outputs, outputs, 3)]
        self.residual = nn.Sequential(*first, *second)
        self.shortcut = nn.Identity() if inputs == outputs else CausalConv3d(inputs, outputs, 1)

    def forward(self, x, feat_cache=None, feat_idx=None):
        y = x
        for layer in self.residual:
            if feat_cache is None or not isinstance(layer, CausalConv3d):
                y = layer(y)
                continue
            history = feat_cache[feat_idx[0]]
            feat_cache[feat_idx[0]] = (y if history is None else torch.cat([history, y], 2))[:, :, -2:]
            feat_idx[0] += 1
            y = layer(y, history)
        return y + self.shortcut(x)


class Resample(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.resample = nn.Sequential(*layers)

    def forward(self, x):
        return self.resample(x.transpose(1, 2).flatten(0, 1)).unflatten(0, (len(x), -1)).transpose(1, 2)


class Coder(nn.Module):
    def __init__(self, inputs, dim, outputs, resample):
        super().__init__()
        self.conv1 = CausalConv3d(inputs, dim, 3)
        self.middle = nn.Sequential(ResidualBlock(dim, 2 * dim), resample, ResidualBlock(2 * dim, 2 * dim))
        self.head = nn.Sequential(RMS_norm(2 * dim), nn.SiLU(), CausalConv3d(2 * dim, outputs, 3))

    def forward(self, x, feat_cache=None, feat_idx=None):
        for layer in (self.conv1, *self.middle, *self.head):
            if isinstance(layer, ResidualBlock):
                x = layer(x, feat_cache, feat_idx)
            elif isinstance(layer, CausalConv3d) and feat_cache is not None:
                index, cache = feat_idx[0], feat_cache[feat_idx[0]]
                feat_cache[index] = (x if cache is None else torch.cat([cache, x], 2))[:, :, -2:]
                feat_idx[0] += 1
                x = self.convolve(layer, x, cache)
            else:
                x = layer(x)
        return x

    def convolve(self, layer, x, cache):
        return layer(x, cache)


class Encoder3d(Coder):
    def __init__(self, dim=8, z_dim=4, dim_mult=(), num_res_blocks=1, temperal_downsample=()):
        halve = Resample(nn.ZeroPad2d((0, 1, 0, 1)), ops.Conv2d(2 * dim, 2 * dim, 3, stride=2))
        super().__init__(3, dim, z_dim, halve)


class Decoder3d(Coder):
    def __init__(self, dim=8, z_dim=4, dim_mult=(), num_res_blocks=1, temperal_upsample=()):
        double = nn.Upsample(scale_factor=(2.0, 2.0), mode="nearest-exact")
        super().__init__(z_dim, dim, 3, Resample(double, ops.Conv2d(2 * dim, 2 * dim, 3, padding=1)))


class WanVAE_(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = Encoder3d(), Decoder3d()

    def encode(self, x):
        coder, caches = self.encoder, [None] * 6
        return torch.cat([coder(chunk, caches, [0]) for chunk in x.tensor_split([1, 3], dim=2)], 2)

    def decode(self, z):
        coder, caches = self.decoder, [None] * 6
        return torch.cat([coder(chunk, caches, [0]) for chunk in z.tensor_split([1, 3], dim=2)], 2)


class WanVAE:
    def __init__(self, model):
        self.model = model

    def decode(self, z):
        with torch.autocast(z.device.type, torch.float16):
            return self.model.decode(z)
