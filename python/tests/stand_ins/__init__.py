"""Small imitations of code that is on no package index: they have its names and its calling conventions."""

import types
from pathlib import Path

import torch


def load(name, *files, edits=(), **given):
    """A new module that is not in `sys.modules`. A later file's classes replace an earlier one's."""
    module = types.ModuleType(name)
    vars(module).update(given)
    source = "".join(Path(__file__).with_name(file).read_text() for file in files)
    for old, new in dict(edits).items():
        assert source.count(old) == 1
        source = source.replace(old, new)
    exec(source, vars(module))
    return module


@torch.no_grad()
def randomized(model):
    """Always with the same weights."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        parameter.uniform_(-1, 1, generator=generator)
        parameter.div_(2).add_(1) if "gamma" in name else parameter.div_(max(parameter[0].numel(), 16) ** 0.5)
    return model.eval()
