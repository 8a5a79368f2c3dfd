"""transfers-drain: nothing stays pending. write-policy: under write-through, what is inserted reaches the host."""

from collections.abc import Iterator

from radixspec.invariants.doubts import share_a_path
from radixspec.invariants.history import Step
from radixspec.invariants.observation import describe
from radixspec.invariants.positions import cached_positions, leads_to
from radixspec.invariants.violation import LABELS, Violation, contract
from radixspec.models.events import Insert
from radixspec.models.state import DEVICE, FULL, HOST, MAMBA, SWA, Prefix

DRAIN, POLICY = "transfers-drain", "write-policy"


def check_drain(step: Step) -> Iterator[Violation]:
    pending = step.after.pending
    for kind in ("backup", "load"):
        if f"{kind}s" in pending and not pending.keys() & {f"{kind} acks", f"unsent {kind}s"}:
            yield contract(DRAIN, f"{kind} stuck", f"a {kind} stays open with no ack left to end it")
    if step.operation in ("release", "flush", "drain") and pending:
        left = ", ".join(f"{count} {kind}" for kind, count in pending.items())
        yield contract(DRAIN, next(iter(pending)), f"with every request gone there remain: {left}")


def check_write_through(step: Step) -> Iterator[Violation]:
    """Under the selective policy the hit counts are hidden, so the core's own requests are followed."""
    asked = [node for insert in step.of(Insert) for node in insert.result.backups]
    wanted = list(asked)
    if step.serving.tree.write_policy == "write_through":
        wanted += [it.key for each in step.publications for it in each.made if len(it.key.units) > each.request.counted]
    refused = step.backups_without_room() if wanted else []
    for key in dict.fromkeys(wanted):
        # When a backup is sent is policy.
        is_due = "unsent backups" not in step.after.pending and not any(leads_to(node, key) for node in refused)
        step.history.tally.count("write-policy: write-through copies", is_due)
        if is_due:
            yield from _is_on_the_host(step, key, key in asked)


def _is_being_copied(step: Step, key: Prefix) -> bool:
    """A window or a state that is added meanwhile waits for a later backup."""
    copies = (lock for lock in step.before.locks if lock.holder in ("a backup", "a load-back"))
    return any(share_a_path(lock.node, key) for lock in copies)


def _is_on_the_host(step: Step, key: Prefix, was_asked_for: bool) -> Iterator[Violation]:
    on_device, on_host = (cached_positions(step.after, key, (tier,)) for tier in (DEVICE, HOST))
    if missing := on_device[FULL] - on_host[FULL]:
        summary = f"{describe(key)} is not backed up from position {min(missing)}, although the host has room"
        yield contract(POLICY, "Full not backed up", summary)
    elif was_asked_for and key in step.after.nodes and not _is_being_copied(step, key):
        slots = step.after.nodes[key].slots
        for component in (SWA, MAMBA) if step.serving.tree.swa_host_pool else (MAMBA,):
            if (DEVICE, component) in slots and (HOST, component) not in slots:
                summary = f"{LABELS[component]} of {describe(key)} is not backed up, although the host has room"
                yield contract(POLICY, f"{LABELS[component]} not backed up", summary)
