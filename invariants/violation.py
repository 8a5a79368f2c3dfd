from dataclasses import dataclass
from typing import Literal, NamedTuple

from radixspec.models.state import Prefix

Kind = Literal["contract", "parity", "spec", "change"]  # a change is what `diff` finds


class Owed(NamedTuple):
    """What the cache should have had for a key, for an exported test to assert."""

    key: Prefix
    component: str
    length: int  # of the hit; or where the node ends; or for storage, the number of such pages that is too few


@dataclass(frozen=True)
class Violation:
    check: str
    field: str  # what differed or broke, without any value that varies between cases
    summary: str
    details: tuple[str, ...] = ()
    kind: Kind = "contract"
    facts: frozenset[str] = frozenset()  # what was special about the state, for matching known findings
    owed: Owed | None = None
    aliases: tuple[str, ...] = ()  # other fields by which a known-findings entry may name it

    @property
    def signature(self) -> str:
        return f"{self.kind}/{self.check}/{self.field}"


LABELS = {"full": "Full", "swa": "SWA", "short_swa": "short SWA", "mamba": "Mamba"}


def pool_label(pool: tuple[str, str]) -> str:
    return LABELS[pool[1]] if pool[0] == "device" else f"host {LABELS[pool[1]]}"
