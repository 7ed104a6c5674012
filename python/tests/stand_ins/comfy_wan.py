# ruff: noqa: F821
"""Follows wan.py, and gives it the conventions of a newer ComfyUI."""


class CausalConv3d(ops.Conv3d):
    def __init__(self, inputs, outputs, size):
        super().__init__(inputs, outputs, size, padding=(0, size // 2, size // 2))
        self._padding = size - 1

    def forward(self, x, cache_x=None, cache_list=None, cache_idx=None):
        if cache_list is not None:
            cache_x, cache_list[cache_idx] = cache_list[cache_idx], None
        if cache_x is None and x.shape[2] == 1:
            return super().forward(x, autopad="causal_zero")
        stream = x if cache_x is None else torch.cat([cache_x, x], 2)
        return super().forward(F.pad(stream, (0, 0, 0, 0, self._padding + x.shape[2] - stream.shape[2], 0)))


class RMS_norm(RMS_norm):
    def __init__(self, channels):
        super().__init__(channels)
        self.bias = None

    def forward(self, x):
        return self.scale * self.gamma.to(x) * F.normalize(x)


class Encoder3d(Encoder3d):
    def convolve(self, layer, x, cache):
        caches = [cache]
        y = layer(x, cache_list=caches, cache_idx=0)
        assert caches == [None]
        return y


class Decoder3d(Decoder3d):
    def forward(self, x, feat_cache=None, feat_idx=None):
        return list(super().forward(x, feat_cache, feat_idx).split(1, dim=2))


class WanVAE_(WanVAE_):
    def decode(self, z):
        caches = [None] * 6
        chunks = z.tensor_split([1, 3], dim=2)
        return torch.cat([frame for chunk in chunks for frame in self.decoder(chunk, caches, [0])], 2)
