"""What was found in a source's rows, so that nothing is dropped unsaid."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

_LISTED = 20


@dataclass
class Tally:
    forms: Counter[str] = field(default_factory=Counter)
    unused: set[str] = field(default_factory=set)
    remarks: Counter[str] = field(default_factory=Counter)  # each follows its count in a warning

    def leave_unused(self, fields: Iterable[str]) -> None:
        if len(self.unused) <= _LISTED:
            self.unused.update(name[:40] for name in fields)

    def summary(self) -> str:
        forms = ", ".join(f"{form} ({count:,})" for form, count in self.forms.most_common())
        names = [*sorted(self.unused)[:_LISTED], *["..."] * (len(self.unused) > _LISTED)]
        unused = [f"fields not used: {', '.join(names)}"] if names else []
        return "; ".join([forms, *unused])

    def warnings(self, source: str) -> list[str]:
        return [f"{source}: {count:,} {remark}" for remark, count in self.remarks.items()]
