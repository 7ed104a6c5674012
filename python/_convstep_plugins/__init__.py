"""The entry points for vLLM and SGLang, which call them in every process once convstep is installed.

They lie outside the convstep package so that an engine imports nothing more unless it is asked to.
"""

import os

_SWITCH = dict.fromkeys(["1", "true", "on", "yes"], True) | dict.fromkeys(
    ["", "0", "false", "off", "no"], False
)


def _is_on() -> bool:
    value = os.environ.get("CONVSTEP_PLUGIN", "")
    if (is_on := _SWITCH.get(value.strip().lower())) is None:
        raise ValueError(f"CONVSTEP_PLUGIN is {value!r}, expected 1 or 0")
    return is_on


def vllm() -> None:
    if _is_on():
        from convstep._plugins import plug_into_vllm

        plug_into_vllm()


def sglang() -> None:
    if _is_on():
        from convstep._plugins import plug_into_sglang

        plug_into_sglang()
