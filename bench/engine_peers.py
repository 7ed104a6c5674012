"""vLLM's and SGLang's Triton conv1d, from their installed packages.

Only the one file of each is loaded, with stand-ins for what it imports from its engine. So
`pip install --no-deps vllm sglang` is enough.
"""

import importlib.util
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

import torch

SOURCES = {
    "vllm": "model_executor/layers/mamba/ops/causal_conv1d.py",
    "sglang": "kernels/ops/mamba/causal_conv1d_triton.py",
}
VLLM_BLOCK = 8  # tokens


def _imports_of(engine: str) -> dict[str, Any]:
    has_pdl = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (9, 0)
    platform = SimpleNamespace(is_arch_support_pdl=lambda: has_pdl, is_cpu=lambda: False)
    if engine == "vllm":
        triton = importlib.import_module("triton")
        return {
            "vllm.platforms": SimpleNamespace(current_platform=platform),
            "vllm.triton_utils": SimpleNamespace(triton=triton, tl=triton.language),
            "vllm.v1.attention.backends.utils": SimpleNamespace(NULL_BLOCK_ID=0, PAD_SLOT_ID=-1),
        }

    class AlwaysTriton:
        def __call__(self: Any, *positional: Any, **keywords: Any) -> Any:
            return self.forward_triton(*positional, **keywords)

    return {
        "sglang.kernels.fused_op": SimpleNamespace(BaseFusedOp=AlwaysTriton),
        "sglang.kernels.jit.utils": platform,
        "sglang.kernels.spec": MagicMock(),
        "sglang.srt.batch_invariant_ops": MagicMock(),
    }


def _mend_the_interpreter() -> None:
    """In Triton 3.9's interpreter a comparison of scalars spreads to integers, which are no valid mask."""
    interpreter = importlib.import_module("triton.runtime.interpreter")
    splat = interpreter.InterpreterBuilder.create_splat

    def splat_keeping_bools(self: Any, shape: Any, scalar: Any) -> Any:
        if scalar.data.dtype == bool:
            scalar = interpreter.TensorHandle(scalar.data, interpreter.tl.int1)
        return splat(self, shape, scalar)

    interpreter.InterpreterBuilder.create_splat = splat_keeping_bools


class _Interpreted:
    """vLLM's grid function writes to the arguments that it is shown, which Triton's interpreter then uses."""

    def __init__(self, kernel: Any) -> None:
        self.kernel = kernel

    def __getitem__(self, grid: Any) -> Any:
        return self.kernel[lambda arguments: grid(dict(arguments))]


@cache
def load(engine: str) -> ModuleType:
    package = importlib.util.find_spec(engine)
    if not (package and package.submodule_search_locations):
        sys.exit(f"{engine} is not installed")
    path = Path(package.submodule_search_locations[0], SOURCES[engine])
    spec = importlib.util.spec_from_file_location(f"{engine}_conv1d", path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.modules.update(_imports_of(engine))
    spec.loader.exec_module(module)
    if not torch.cuda.is_available():
        _mend_the_interpreter()
        if engine == "vllm":
            vars(module)["_causal_conv1d_fwd_kernel"] = _Interpreted(module._causal_conv1d_fwd_kernel)
    return module


def blocks(lengths: Sequence[int], size: int, device: str) -> torch.Tensor:
    """A row and a block of its tokens for each Triton program. An engine makes this once a batch."""
    pairs = [(row, block) for row, length in enumerate(lengths) for block in range(-(-length // size))]
    return torch.tensor(pairs, dtype=torch.int32, device=device)


def vllm_metadata(lengths: Sequence[int], device: str) -> SimpleNamespace:
    """Without it, vLLM's function waits for the device in each call."""
    rows, offsets = blocks(lengths, VLLM_BLOCK, device).t().contiguous().unbind()
    tables = {"batch_ptr": rows.clone(), "token_chunk_offset_ptr": offsets.clone()}
    schedule = {"tot": len(rows), "mlist": rows, "mlist_len": len(rows), "offsetlist": offsets}
    return SimpleNamespace(nums_dict={VLLM_BLOCK: schedule | tables}, **tables)
