"""A finding, told so that a maintainer can follow it without knowing this project."""

import msgspec

from radixspec.differential.formats import operations as ops
from radixspec.differential.formats.config import Config
from radixspec.invariants.observation import show_namespace, show_tokens
from radixspec.invariants.violation import LABELS

from .report import Finding

MOST_STEPS_TOLD = 12
_IN_THE_HEADLINE = ("page", "window", "mamba", "write_policy")


def tell(finding: Finding, version: str, rerun: str) -> str:
    failure, case = finding.failure, finding.case
    violation = failure.violation
    label = "KNOWN" if failure.known else "FAIL "
    cores = f"{failure.core} core{'s' * (' and ' in failure.core)}"
    lines = [
        f"{label} {violation.kind} / {violation.check}: {violation.summary}",
        f"      {cores}, sglang {version}; {tell_config(case.config)}",
        "",
    ]
    steps = list(enumerate((case.ops + ops.ENDING)[: failure.step + 1]))
    if len(steps) > MOST_STEPS_TOLD:
        lines.append(f"     ({len(steps) - MOST_STEPS_TOLD} earlier operations are in the case file)")
    told = [(index, tell_operation(op)) for index, op in steps[-MOST_STEPS_TOLD:]]
    width = min(max((len(text) for _, text in told), default=0), 52)
    for index, text in told:
        remark = finding.frames[index].remark if index < len(finding.frames) else ""
        marker = "<- here" if index == failure.step else ""
        lines.append(f"{index + 1:3}  {text:{width}}  {'  '.join(filter(None, [remark, marker]))}".rstrip())
    lines.append("")
    lines += [f"      {detail}" for detail in (*violation.details, finding.reason) if detail]
    lines.append(f"      {rerun}")
    return "\n".join(map(printable, lines))


def printable(line: str) -> str:
    """Names come from case files, and must not steer a terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in line)


def tell_config(config: Config) -> str:
    parts = ["+".join(LABELS[component] for component in config.settings().components), f"page {config.page}"]
    parts += [f"window {config.window}"] * bool(config.window) + [f"{config.mamba}"] * bool(config.mamba)
    parts.append(config.write_policy or "no host tier")
    default = Config()
    for name, value in msgspec.structs.asdict(config).items():
        if name not in _IN_THE_HEADLINE and value != getattr(default, name):
            words = name.replace("_", " ")
            parts.append(words if value is True else f"{words} {'off' if value is False else value}")
    return ", ".join(parts)


def _key(key: ops.Key) -> str:
    return show_tokens(key.tokens) + show_namespace(key.namespace)


def _prompt(prompt: ops.Prompt) -> str:
    notes = [f"priority {prompt.priority}"] * bool(prompt.priority) + ["and finish"] * prompt.ends_at_prefill
    notes += [f"then {prompt.first_output}"] * (prompt.first_output != 1)
    notes += [f"session {prompt.session}"] * bool(prompt.session)
    return " ".join([prompt.request, _key(prompt.key), *(f"({note})" for note in notes)])


def tell_operation(op: ops.Op) -> str:
    words: list[str | int | None]
    match op:
        case ops.Admit():
            words = [", ".join(map(_prompt, op.prompts)) or "the next chunk", op.chunk and f"in chunks of {op.chunk}"]
        case ops.Arrive():
            words = [_prompt(op.prompt), op.matched and "is matched, and waits"]
        case ops.Decode():
            words = [" ".join(op.requests), show_tokens(op.tokens)]
        case ops.Finish():
            words = [op.request, f"after drafts {show_tokens(op.past_stop)}" if op.past_stop else None]
        case ops.Close():
            words = [f"session {op.session}"]
        case ops.Abort() | ops.Retract():
            words = [op.request]
        case ops.Match():
            words = [_key(op.key)]
        case ops.Lock():
            words = [op.holder, _key(op.key), op.host and "on the host", op.skip_state and "without the state"]
        case ops.Unlock():
            words = [op.holder, op.window_only and "(the window only)"]
        case ops.Evict():
            words = [", ".join(f"{n} {LABELS[name]}" for name, n in msgspec.structs.asdict(op).items() if n)]
        case ops.EvictHost():
            words = [f"{op.count} {LABELS[op.component]}"]
        case ops.Work():
            words = [f"the storage {op.worker} worker takes a step"]
        case ops.FailStorage():
            words = [f"a {op.access} will fail", op.after and f"after {op.after} pages"]
        case ops.LosePage():
            words = [f"stored page {op.index}"]
        case _:
            words = [_MEANING[type(op)]]
    if (rank := getattr(op, "rank", None)) is not None:
        words.append(f"on rank {rank}")
    return f"{op.__struct_config__.tag!s:7} " + " ".join(str(word) for word in words if word)


_MEANING = {
    ops.Flush: "the cache",
    ops.Land: "the oldest copy",
    ops.Poll: "acks and storage queues",
    ops.Settle: "all transfers",
    ops.Wait: "past the prefetch deadline",
    ops.Release: "every request and lock",
    ops.Drain: "the cache, one victim at a time",
}
