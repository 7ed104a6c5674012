"""Streaming causal convolutions for generative models, on CUDA and on the CPU."""

from . import sglang, vllm
from ._conv1d import causal_conv1d_decode_step, causal_conv1d_fn, causal_conv1d_update
from ._conv3d import PackedWeight, causal_conv3d_cache_step, pack_weight
from ._cross_check import cross_check
from ._native import version as __version__
from ._norm import group_norm_silu, norm_silu
from ._patch import PatchReport, patch, unpatch
from ._stream import DecodeStream
from ._verdict import CrossCheck, KernelResult

__all__ = [
    "CrossCheck",
    "DecodeStream",
    "KernelResult",
    "PackedWeight",
    "PatchReport",
    "__version__",
    "causal_conv1d_decode_step",
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "causal_conv3d_cache_step",
    "cross_check",
    "group_norm_silu",
    "norm_silu",
    "pack_weight",
    "patch",
    "sglang",
    "unpatch",
    "vllm",
]
