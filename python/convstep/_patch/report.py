"""What the user is told: a report from `patch`, and later a warning for each reason to run stock."""

import warnings
from collections import Counter
from dataclasses import dataclass, field

from .tracing import runs_while_tracing

TRIAL_ID = "trial"
"""Of a trial's own models, which the user never sees and so gets no warnings of."""
_warned: set[tuple[str, str]] = set()


@dataclass
class PatchReport:
    """What `patch` did, by the names of the model's modules."""

    model: str
    served: dict[str, str] = field(default_factory=dict)
    """What convstep now does for each."""
    left: dict[str, str] = field(default_factory=dict)
    """Why each stays stock."""

    def __repr__(self) -> str:
        lines = [f"convstep serves {len(self.served)} modules of {self.model}"]
        for verb, modules in (("served", self.served), ("left", self.left)):
            for text, count in Counter(modules.values()).items():
                first = next(name for name, each in modules.items() if each == text)
                lines.append(f"  {verb} {first}{f' and {count - 1} more' if count > 1 else ''}: {text}")
        return "\n".join(lines)


@runs_while_tracing
def warn_once(patch_id: str, reason: str) -> bool:
    """The modules that were patched together share an id, and give each reason once between them."""
    is_new = patch_id != TRIAL_ID and (patch_id, reason) not in _warned
    if is_new:
        _warned.add((patch_id, reason))
        warnings.warn(f"convstep leaves a call on its stock path: {reason}", stacklevel=2)
    return is_new
