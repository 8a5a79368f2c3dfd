from dataclasses import dataclass
from typing import Literal

Kind = Literal["contract", "parity", "spec", "change"]  # a change is what `diff` finds


@dataclass(frozen=True)
class Violation:
    check: str
    field: str  # what differed or broke, without any value that varies between cases
    summary: str
    details: tuple[str, ...] = ()
    kind: Kind = "contract"
    facts: frozenset[str] = frozenset()  # what was special about the state, for matching known findings

    @property
    def signature(self) -> str:
        return f"{self.kind}/{self.check}/{self.field}"


LABELS = {"full": "Full", "swa": "SWA", "mamba": "Mamba"}


def pool_label(pool: tuple[str, str]) -> str:
    return LABELS[pool[1]] if pool[0] == "device" else f"host {LABELS[pool[1]]}"
