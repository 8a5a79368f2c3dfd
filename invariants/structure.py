"""tree-structure: the tree is well formed. sanity-check: SGLang's own check agrees."""

import re
from collections.abc import Iterator

from radixspec.models.tree import DEVICE, FULL, HOST, MAMBA, Prefix

from .history import Step
from .observation import NodeView, describe
from .violation import Violation, pool_label

CHECK = "tree-structure"


def check(step: Step) -> Iterator[Violation]:
    for prefix in step.after.misplaced[:1]:
        yield Violation(CHECK, "key", f"node {describe(prefix)} is not where its key leads")
    for prefix, node in step.after.nodes.items():
        if problem := _problem(step, prefix, node):
            yield Violation(CHECK, problem, f"node {describe(prefix)} {problem}")
            break
    if complaint := step.seen.complaint:
        lines = complaint.splitlines()
        # One entry per kind of complaint, so that a known one cannot hide another.
        kinds = {
            re.sub(r"\[[^]]*\d\)?\]|\{.*?\}|-?\d+", "#", line.strip()): line.strip() for line in lines[1:] or lines
        }
        for kind, line in kinds.items():
            yield Violation("sanity-check", kind, f"SGLang's sanity_check fails: {line}")


def _problem(step: Step, prefix: Prefix, node: NodeView) -> str | None:
    settings = step.serving.tree
    if node.length % settings.page:
        return "is not a whole number of pages"
    for pool, slots in node.slots.items():
        if len(slots) != (1 if pool[1] == MAMBA else node.length):
            return f"has the wrong number of {pool_label(pool)} slots"
        if pool[0] == DEVICE and (DEVICE, FULL) not in node.slots:
            return f"has {pool_label(pool)} without Full"
    if (DEVICE, FULL) not in node.slots and (HOST, FULL) not in node.slots:
        return "has Full on neither tier"
    if start := len(prefix.units) - node.length:
        parent = step.after.nodes.get(prefix.cut(start))
        if parent is None:
            return "has no parent"
        for tier in (DEVICE,) if settings.write_back else (DEVICE, HOST):
            if (tier, FULL) in node.slots and (tier, FULL) not in parent.slots:
                return f"is on the {tier} while its parent is not"
    return None
