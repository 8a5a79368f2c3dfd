"""write-policy, transfers-drain: a copy is sent, and its ack taken, as soon as that can be done."""

from collections.abc import Iterator

from radixspec.invariants.activities import Poll, QueueLoad, QueueWrite
from radixspec.invariants.history import Step
from radixspec.invariants.traffic import Planned
from radixspec.invariants.violation import Violation, policy

CHECK = "write-policy"


def check(step: Step) -> Iterator[Violation]:
    settings = step.serving.tree
    for kind, copies in (("backup", step.of(QueueWrite)), ("load-back", step.of(QueueLoad))):
        if any(not (copy.queued or copy.short_of) for copy in copies):
            yield policy(CHECK, f"{kind} refused", f"a {kind} was refused although every pool has room")
    if any(poll.acks_missed for poll in step.of(Poll)):
        yield policy("transfers-drain", "ack missed", "a copy had landed, and the poll did not take its ack")
    elif any(plan.acks_missed for plan in step.of(Planned)):
        summary = "a copy had landed, and the next batch was planned with its slots still locked"
        yield policy("transfers-drain", "ack missed", summary)
    is_unsent = step.operation in ("admit", "finish", "poll") and "unsent backups" in step.after.pending
    if is_unsent and not (settings.write_back or settings.buffer_only):
        yield policy("transfers-drain", "backup unsent", "a queued backup was not sent when the batch ended")
