from collections import Counter
from dataclasses import dataclass, field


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
