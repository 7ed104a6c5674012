"""The families of the fused tier. docs/architecture.md says how to add one."""

from . import hunyuan_video, hunyuan_video15, qwen_image, wan

FAMILIES = [
    wan.FAMILY,
    qwen_image.FAMILY,
    hunyuan_video.FAMILY,
    hunyuan_video15.FAMILY,
]
