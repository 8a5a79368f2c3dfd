"""write-policy: what a policy says is backed up is. transfers-drain: nothing stays pending."""

from collections.abc import Iterator

from radixspec.models.state import DEVICE, FULL, HOST, MAMBA, SWA

from .history import Step
from .hits import cached_positions
from .observation import Call, describe
from .violation import LABELS, Owed, Violation


def check(step: Step) -> Iterator[Violation]:
    settings = step.serving.tree
    yield from _acks_are_seen(step)
    if not settings.write_policy:
        return
    for copy in step.named("queue_write", "queue_load"):
        if not (copy.result["queued"] or copy.result["short_of"]):
            kind = "backup" if copy.name == "queue_write" else "load-back"
            yield Violation("write-policy", f"{kind} refused", f"a {kind} was refused although every pool has room")
    if settings.buffer_only:
        return
    yield from _write_back_loses_nothing(step) if settings.write_back else _write_through_copies(step)


def host_fell_short(call: Call) -> bool:
    return bool(len(call.result["freed_on_host"].get(call.args["component"], ())) < call.args["quota"])


def _acks_are_seen(step: Step) -> Iterator[Violation]:
    pending = step.after.pending
    if any(poll.result["acks_missed"] for poll in step.named("poll")):
        yield Violation("transfers-drain", "ack missed", "a copy had landed, and the poll did not take its ack")
    for kind in ("backup", "load"):
        if f"{kind}s" in pending and not pending.keys() & {f"{kind} acks", f"unsent {kind}s"}:
            yield Violation("transfers-drain", f"{kind} stuck", f"a {kind} stays open with no ack left to end it")
    if step.operation in ("admit", "finish", "poll") and "unsent backups" in pending:
        if not (step.serving.tree.write_back or step.serving.tree.buffer_only):
            yield Violation("transfers-drain", "backup unsent", "a queued backup was not sent when the batch ended")
    elif step.operation in ("release", "flush", "drain") and pending:
        left = ", ".join(f"{count} {kind}" for kind, count in pending.items())
        yield Violation("transfers-drain", next(iter(pending)), f"with every request gone there remain: {left}")


def _write_through_copies(step: Step) -> Iterator[Violation]:
    """Under the selective policy the hit counts are hidden, so the core's own requests are followed."""
    if any(map(host_fell_short, step.named("evict_host"))):
        return
    settings = step.serving.tree
    wanted = [node for insert in step.named("insert") for node in insert.result["backups"]]
    if settings.write_policy == "write_through":
        published = (published for checkpoint in step.checkpoints for published in checkpoint.expected)
        wanted += [each.key for each in published if len(each.key.units) > each.counted]
    for key in wanted:
        on_device, on_host = (cached_positions(step.after, key, (tier,)) for tier in (DEVICE, HOST))
        if missing := on_device[FULL] - on_host[FULL]:
            summary = f"{describe(key)} is not backed up from position {min(missing)}, although the host has room"
            yield Violation("write-policy", "Full not backed up", summary)
            return
    for key in (node for insert in step.named("insert") for node in insert.result["backups"]):
        slots = step.after.nodes[key].slots if key in step.after.nodes else {}
        for component in (SWA, MAMBA) if settings.swa_host_pool else (MAMBA,):
            if (DEVICE, component) in slots and (HOST, component) not in slots and not step.before.pending:
                summary = f"{LABELS[component]} of {describe(key)} is not backed up, although the host has room"
                yield Violation("write-policy", f"{LABELS[component]} not backed up", summary)
                return


def _write_back_loses_nothing(step: Step) -> Iterator[Violation]:
    if not step.named("eviction") or step.named("evict_host", "path_cap", "reset"):
        return
    for key, node in step.before.nodes.items():
        if node == step.after.nodes.get(key):
            continue
        before = cached_positions(step.before, key, (DEVICE, HOST))
        after = cached_positions(step.after, key, (DEVICE, HOST))
        for component in (FULL, MAMBA, SWA) if step.serving.tree.swa_host_pool else (FULL, MAMBA):
            if lost := before[component] - after[component]:
                label = LABELS[component]
                summary = f"{label} at position {min(lost)} of {describe(key)} was dropped although the host has room"
                dropped = [call.result["freed"] for call in step.named("next_victim")]
                unasked = any(SWA in freed and component in freed for freed in dropped)
                facts = frozenset(["inner SWA dropped without a backup request"] if unasked else [])
                yield Violation(
                    "write-policy", f"{label} dropped", summary, facts=facts, owed=Owed(key, component, len(key.units))
                )
                return
