"""The harness's own record of the requests. Duties are judged from it, never from the spec's tree."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from radixspec.models.serving import requests
from radixspec.models.serving.requests import Published, Request, Serving
from radixspec.models.state import MAMBA, Prefix

from .observation import Call, Observation, Snapshot, flatten
from .stamps import stamps_of


class Checkpoint(NamedTuple):
    call: Call
    request: Request
    expected: list[Published]
    windows_were_held: bool


@dataclass
class Step:
    """One step, as every checker sees it."""

    serving: Serving
    before: Snapshot
    seen: Observation
    calls: list[Call]  # flattened
    requests: dict[str, Request]
    writers: dict[int, tuple[Prefix, int]]  # by stamp: the text and the position that it was computed for
    checkpoints: list[Checkpoint] = field(default_factory=list)
    lookups: list[tuple[Call, Prefix]] = field(default_factory=list)  # each with the key that it should use
    rooms: list[tuple[Call, list[int]]] = field(default_factory=list)  # each with its requests' lengths
    marks: set[str] = field(default_factory=set)  # situations that only a checker can tell
    operation: str = ""

    @property
    def after(self) -> Snapshot:
        return self.seen.snapshot

    def named(self, *names: str) -> list[Call]:
        return [call for call in self.calls if call.name in names]


def published_by(checkpoint: Call) -> list[Published]:
    inserts = [call.args for call in checkpoint.inner if call.name == "insert" and call.args["key"].units]
    return [Published(*(args[name] for name in Published._fields)) for args in inserts]


def _slot_was_near(checkpoint: Call) -> bool:
    """Whether its eviction was right to come up empty is for the eviction's own duty to say."""
    in_vain = any(call.name == "eviction" and not call.result["evicted"].get(MAMBA) for call in checkpoint.inner)
    return bool(checkpoint.result["states_left"]) and not in_vain


class History:
    def __init__(self, serving: Serving, predates_spec: bool) -> None:
        self.serving, self.predates_spec = serving, predates_spec
        self.requests: dict[str, Request] = {}
        self.writers: dict[int, tuple[Prefix, int]] = {}
        self.on_device: dict[str, int] = {}  # by request: what its latest lookup found there
        self.latest = Snapshot()

    def advance(self, seen: Observation, operation: str) -> Step:
        step = Step(self.serving, self.latest, seen, list(flatten(seen.calls)), self.requests, self.writers)
        step.operation, self.latest = operation, seen.snapshot
        for call in step.calls:
            if "request" in call.args:
                self._follow(call, step)
            elif call.name == "decode_room" and call.result["free"]:
                step.rooms.append((call, [self.requests[name].computed for name in call.args["requests"]]))
            elif call.name == "decode":
                for name in call.args["requests"]:
                    requests.start_decode_step(self.serving, self.requests[name], call.args["draft"])
        return step

    def _follow(self, call: Call, step: Step) -> None:
        args, name = call.args, call.args["request"]
        if call.name == "enqueue":
            self.requests[name] = Request(args["namespace"], args["tokens"], len(args["tokens"]), args["priority"])
        request = self.requests[name]
        match call.name:
            case "lookup":
                step.lookups.append((call, request.lookup_key(self.serving)))
                found = next((inner.result for inner in call.inner if inner.name == "match"), {})
                self.on_device[name] = call.result["on_device"]
                request.swa_branch, request.mamba_branch = found.get("swa_branch"), found.get("mamba_branch")
            case "admission" if call.result["admitted"]:
                request.shared = request.computed = call.result["hit"]
                request.locked = frozenset(self.serving.tree.components)
                # Storage can show a longer branch than the tree did.
                request.swa_branch = call.result.get("storage_branch", request.swa_branch)
                if any(inner.name == "linked_load" for inner in call.inner):
                    requests.load_from_store(self.serving, request, self.on_device[name])
            case "forward":
                request.tracked_before = request.tracked if args["tracked"] else request.tracked_before
                request.computed, request.tracked = args["end"], args["tracked"] or request.tracked
                request.tokens += args["output"]
                text = request.text(self.serving)
                own = stamps_of(text)
                self.writers.update((own[at], (text, at)) for at in range(args["start"], args["end"]))
            case "checkpoint":
                held = request.locked.issuperset(self.serving.tree.windows)
                if args["stop"]:
                    requests.stop_at(self.serving, request, args["stop"])
                # A checkpoint is optional: it is skipped when no slot can be had for the state.
                had_slot = (
                    args["finished"] or any(inner.name == "insert" for inner in call.inner) or _slot_was_near(call)
                )
                expected = requests.checkpoint(self.serving, request, args["finished"], bool(had_slot))
                if self.predates_spec:
                    expected = published_by(call)  # when to publish was decided otherwise then
                step.checkpoints.append(Checkpoint(call, request, expected, held))
            case "retract":
                self.requests[name] = Request(
                    request.namespace, request.tokens, request.prompt_length, request.priority
                )
