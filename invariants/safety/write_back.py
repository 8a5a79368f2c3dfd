"""write-policy: under write_back, an eviction from the device loses nothing that the host has room for."""

from collections.abc import Iterator

from radixspec.invariants import causes
from radixspec.invariants.history import Step
from radixspec.invariants.observation import NodeView, describe
from radixspec.invariants.positions import cached_positions, leads_to
from radixspec.invariants.violation import LABELS, Violation, contract
from radixspec.models import events as on
from radixspec.models.state import DEVICE, FULL, HOST, MAMBA, SWA, Prefix

CHECK = "write-policy"


def check(step: Step) -> Iterator[Violation]:
    if not any(isinstance(call, on.FREES_ON_DEVICE) and call.result.freed for call in step.calls):
        return
    verdicts, refused = [], step.backups_without_room()
    for key, node in step.before.nodes.items():
        now = step.after.nodes.get(key)
        if now and now.slots.keys() >= node.slots.keys() and now.length == node.length:
            continue
        start = len(key.units) - node.length
        after = cached_positions(step.after, key, (DEVICE, HOST))
        for component in (FULL, MAMBA, SWA) if step.serving.tree.swa_host_pool else (FULL, MAMBA):
            if (DEVICE, component) not in node.slots:
                continue
            lost = set(range(len(key.units) - 1 if component == MAMBA else start, len(key.units))) - after[component]
            is_kept = not lost or _was_given_up(step, key, node, component)
            had_no_room = any(len(victim.units) > start and leads_to(victim, key) for victim in refused)
            verdicts.append(is_kept or not had_no_room)
            if not (is_kept or had_no_room):
                label = LABELS[component]
                summary = f"{label} at position {min(lost)} of {describe(key)} was dropped although the host has room"
                yield contract(CHECK, f"{label} dropped", summary, facts=_causes(step, key, node, component))
    if verdicts:
        step.history.tally.count("write-policy: write-back loses nothing", any(verdicts))


def _copies(step: Step, key: Prefix, node: NodeView) -> dict[str, set[int]]:
    """The node's host slots before the step, and those that its backups took since. A window's reach upward."""
    slots = {component: set(own) for (tier, component), own in node.slots.items() if tier == HOST}
    start = len(key.units) - node.length
    for commit in step.of(on.CommitBackup):
        is_own = len(commit.node.units) > start and leads_to(commit.node, key)
        for component, taken in commit.slots.items():
            if is_own or (component == SWA and leads_to(key, commit.node)):
                slots.setdefault(component, set()).update(taken)
    return slots


def _was_given_up(step: Step, key: Prefix, node: NodeView, component: str) -> bool:
    """Its host copy made room for another, or went with a subtree that had none, or the path had too many states."""
    copies = _copies(step, key, node).get(component, set())
    for call in step.calls:
        if isinstance(call, on.PathCap) and set(call.result.freed.get(component, ())) & set(
            node.slots[DEVICE, component]
        ):
            return True
        is_on_purpose = isinstance(call, on.EvictHost | on.PathCap | on.DropSubtree)
        if is_on_purpose and not copies.isdisjoint(call.result.freed_on_host.get(component, ())):  # type: ignore[attr-defined]
            return True
    return False


def _causes(step: Step, key: Prefix, node: NodeView, component: str) -> Iterator[str]:
    full = set(node.slots[DEVICE, FULL])
    for call in step.of(on.NextVictim):
        if call.component == SWA and component in call.result.freed and full & set(call.result.freed.get(SWA, ())):
            yield from causes.of_a_lost_part(component, set(_copies(step, key, node)))
