"""A finding, told so that a maintainer can follow it without knowing this project."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from radixspec.differential.compare.frames import Frame
from radixspec.differential.compare.outcome import Failure
from radixspec.differential.formats import operations as ops
from radixspec.differential.formats.case import Case
from radixspec.differential.formats.config import Config
from radixspec.differential.formats.launch import Launch, Model
from radixspec.differential.runner.messages import Place
from radixspec.invariants.observation import show_namespace, show_tokens
from radixspec.invariants.violation import LABELS

from .report import Finding

INDENT = " " * 6
MOST_STEPS_TOLD = 12
LONGEST_OPERATION = 160
LONGEST_LINE = 600  # but a command is never cut
_ATTENTION = {"mha": "full attention", "mla": "MLA", "dsa": "MLA with a sparse-attention indexer"}
_IN_THE_HEADLINE = ("page", "window", "mamba", "write_policy")


class Shown(NamedTuple):
    """A failure in its case."""

    case: Case
    failure: Failure
    frames: Sequence[Frame] = ()
    has_steps: bool = True  # False: it was seen in another case
    first_wrong: int | None = None  # the step at which things first went wrong
    place: Place | None = None

    @property
    def steps(self) -> list[tuple[int, ops.Op]]:
        return list(enumerate((self.case.ops + ops.ENDING)[: self.failure.step + 1])) if self.has_steps else []


def finding_of(shown: Shown, path: Path, version: str, rerun: str, remark: str = "") -> Finding:
    failure, violation = shown.failure, shown.failure.violation
    summary, details = clipped(violation.summary), tuple(map(clipped, violation.details))
    cores = f"{failure.core} cores" if " and " in failure.core else f"{failure.core} core"
    scope = f"{INDENT}{cores}, sglang {version}; {tell_setting(shown.case)}"
    place = shown.place and tell_place(shown.place)
    ending = (INDENT + line for line in (*details, place, clipped(remark), rerun) if line)
    return Finding(
        kind=violation.kind,
        check=violation.check,
        field=violation.field,
        summary=summary,
        details=details,
        story=story(
            bool(failure.known), f"{violation.kind} / {violation.check}: {summary}", scope, *_steps(shown), *ending
        ),
        known=bool(failure.known),
        id=failure.known,
        case=str(path),
        rerun=rerun,
        ops=len(shown.case.ops),
        core=failure.core,
        cause=shown.place,
        first_wrong_op=None if shown.first_wrong is None else shown.first_wrong + 1,
    )


def tell_place(place: Place) -> str:
    lead = "likeliest cause" if place.is_changed else "a weak hint at the cause"
    proof = "; the failure goes with base's version of it" * place.is_confirmed
    return f"{lead}: {place.file}:{place.line}, in {place.function}{proof}"


def story(known: bool, headline: str, *lines: str) -> str:
    return "\n".join(map(printable, [f"{'KNOWN' if known else 'FAIL '} {headline}", *lines]))


def _steps(shown: Shown) -> list[str]:
    steps, lines = shown.steps, [""]
    if len(steps) > MOST_STEPS_TOLD:
        lines.append(f"     ({len(steps) - MOST_STEPS_TOLD} earlier operations are in the case file)")
    told = [(index, tell_operation(op, bool(shown.case.launch))) for index, op in steps[-MOST_STEPS_TOLD:]]
    width = min(max((len(text) for _, text in told), default=0), 52)
    for index, text in told:
        remark = clipped(shown.frames[index].remark, LONGEST_OPERATION) if index < len(shown.frames) else ""
        marker = "<- here" if index == shown.failure.step else "<- first goes wrong" * (index == shown.first_wrong)
        lines.append(f"{index + 1:3}  {text:{width}}  {'  '.join(filter(None, [remark, marker]))}".rstrip())
    return [*lines, ""] if told else []


def clipped(text: str, longest: int = LONGEST_LINE) -> str:
    return text if len(text) <= longest else f"{text[: longest - 4]} ..."


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def printable(line: str) -> str:
    """Names come from case files, and must not steer a terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in line)


def tell_setting(case: Case) -> str:
    return tell_launch(case.launch) if case.launch else tell_config(case.config)


def tell_model(model: Model) -> str:
    parts: list[object] = [_ATTENTION[model.attention], model.window and f"a window of {model.window}"]
    parts += [
        model.mamba_chunk_size and f"Mamba chunks of {model.mamba_chunk_size}",
        model.side_states and "side states",
        model.mtp and "an MTP layer",
        model.torch_native and "torch_native",
    ]
    return ", ".join(map(str, filter(None, parts)))


def tell_launch(launch: Launch) -> str:
    words = [*(f"{name}={value}" for name, value in launch.variables.items()), "sglang serve"]
    commands = (" ".join([*words, shlex.join(server.arguments)]) for server in launch.servers)
    return f"{tell_model(launch.model)}: {'; and '.join(commands)}"


def tell_config(config: Config) -> str:
    parts = ["+".join(LABELS[component] for component in config.settings().components), f"page {config.page}"]
    parts += filter(None, [f"window {config.window}" if config.window else None, config.mamba])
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
    notes = {
        f"priority {prompt.priority}": prompt.priority,
        "and finish": prompt.ends_at_prefill,
        f"then {prompt.first_output}": prompt.first_output != 1,
        f"session {prompt.session}": prompt.session,
    }
    return " ".join([prompt.request, _key(prompt.key), *(f"({note})" for note, holds in notes.items() if holds)])


def _request(op: ops.Generate) -> list[str | int | None]:
    head = op.extends and f"{op.extends} and its answer{f' less {op.without_last}' * bool(op.without_last)} +"
    notes = {
        f"{op.max_new_tokens} new": True,
        f"stop token after {op.stop_after}": op.stop_after,
        "ignore_eos": op.ignore_eos,
        f"priority {op.priority}": op.priority,
        f"LoRA {op.lora!r}": op.lora,
        f"session {op.session}": op.session,
        "thinking": op.reasoning,
        f"accepts {'/'.join(map(str, op.accepts))} drafts": op.accepts,
    }
    return [op.request, head, f"{_key(op.key)},", ", ".join(note for note, holds in notes.items() if holds)]


def tell_operation(op: ops.Op, is_served: bool = False) -> str:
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
        case ops.Generate():
            words = _request(op)
        case ops.Iterate():
            words = [plural(op.times, "round"), op.held and "while no copy lands"]
        case ops.Open():
            words = [op.streaming and "streaming", f"session {op.session}"]
        case ops.Pause():
            words = ["and retract" if op.retract else "in place"]
        case ops.Settle() | ops.Release() if is_served:
            return "run     until every request has ended"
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
        case ops.FailTransfer():
            words = ["a chunk for the decode server will be lost", op.after and f"after {op.after} arrive"]
        case ops.LosePage():
            words = [f"stored page {op.index}"]
        case _:
            words = [_MEANING.get(type(op)) or " ".join(map(str, msgspec.structs.astuple(op)))]
    if (rank := getattr(op, "rank", None)) is not None:
        words.append(f"on rank {rank}")
    return clipped(
        f"{op.__struct_config__.tag!s:7} " + " ".join(str(word) for word in words if word), LONGEST_OPERATION
    )


_MEANING = {
    ops.Flush: "the cache",
    ops.Attach: "the file backend",
    ops.Detach: "storage",
    ops.Land: "the oldest copy",
    ops.Transfer: "what the servers have sent each other arrives",
    ops.Poll: "acks and storage queues",
    ops.Settle: "all transfers",
    ops.Wait: "past the prefetch deadline",
    ops.Release: "every request and lock",
    ops.Drain: "the cache, one victim at a time",
}
