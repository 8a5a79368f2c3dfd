"""The other side of the scheduler's sockets: the requests that a case sends, and what each gets back."""

from __future__ import annotations

from array import array
from dataclasses import dataclass, field

from sglang.srt.managers import io_struct
from sglang.srt.sampling.sampling_params import SamplingParams

from radixspec.differential.adapter import release
from radixspec.differential.adapter.record.log import CallLog
from radixspec.differential.adapter.theirs import Message, Req
from radixspec.differential.formats.conversation import Conversation, Turn, turn_of
from radixspec.differential.formats.operations import Generate
from radixspec.invariants import traffic
from radixspec.invariants.activities import Abort, Enqueue
from radixspec.models.events import JoinSession
from radixspec.models.serving.scheduling import answer_to
from radixspec.models.state import Namespace

_SWITCHES = (io_struct.AttachHiCacheStorageReqOutput, io_struct.DetachHiCacheStorageReqOutput)


@dataclass
class Request:
    op: Generate
    turn: Turn
    text: list[int]  # its prompt, and what the model has emitted for it
    streams: bool
    theirs: Req = None
    namespace: Namespace = (None, None)
    is_announced: bool = False
    received: list[int] = field(default_factory=list)
    ending: str | None = None
    verified: int = 0  # how many times its drafts were


class Clients:
    def __init__(self, log: CallLog, tags_sessions: bool, role: str | None) -> None:
        self.log, self.tags_sessions, self.role = log, tags_sessions, role
        self.conversation = Conversation()
        self.requests: dict[str, Request] = {}
        self.sessions: dict[str, bool] = {}  # those that are open: whether each streams
        self.used_sessions: set[str] = set()
        self.turns: dict[str, list[Request]] = {}  # by open session

    def unfinished(self) -> list[str]:
        return [name for name, request in self.requests.items() if not request.ending]

    def message_for(self, op: Generate) -> Message:
        """None for a name that is taken, an empty prompt, or a turn of a session whose last has not ended."""
        turns = self.turns.get(op.session or "", [])
        if op.request in self.requests or not (op.key.tokens and all(turn.ending for turn in turns)):
            return None
        last = next((it for it in reversed(turns) if it.ending != "abort"), None)
        history = (*last.turn.prompt, *last.received) if last else ()
        turn = self.conversation.add(op, history if op.session in self.sessions else None)
        request = self.requests[op.request] = Request(
            op, turn, list(turn.prompt), self.sessions.get(op.session or "", False)
        )
        fields: dict[str, object] = {}
        if op.session in self.sessions:
            turns.append(request)
            after = last.op.request if last and not self.sessions[op.session] else None
            fields["session_params"] = io_struct.SessionParams(id=op.session, rid=after)
        elif op.session:
            fields["session_id"] = op.session
        if self.role:
            fields |= {"bootstrap_host": "127.0.0.1", "bootstrap_port": 1, "bootstrap_room": len(self.requests)}
        sampling = SamplingParams(
            max_new_tokens=op.max_new_tokens, temperature=0, ignore_eos=op.ignore_eos, stop_token_ids=turn.stop_tokens
        )
        sampling.normalize(None)
        return io_struct.TokenizedGenerateReqInput(
            rid=op.request, input_text=None, input_ids=array("q", turn.prompt[len(history) :]), input_embeds=None,
            mm_inputs=None, token_type_ids=None, sampling_params=sampling, return_logprob=False, logprob_start_len=-1,
            top_logprobs_num=0, token_ids_logprob=None, stream=True, priority=op.priority, lora_id=op.lora,
            extra_key=op.key.extra_key, cache_salt=op.key.salt, require_reasoning=op.reasoning, **fields,
        )  # fmt: skip

    def announce_all(self) -> None:
        for name, request in self.requests.items():
            if request.theirs is not None and not request.is_announced:
                self.announce(name)

    def announce(self, name: str) -> None:
        """Once the scheduler has made a request of the message, and has decided whether it takes it."""
        request = self.requests[name]
        if request.is_announced:
            return
        self._allow_for_aborted_turns(request)
        op, turn, theirs, request.is_announced = request.op, request.turn, request.theirs, True
        # A request that it refuses may still pass through a batch, with a prompt of SGLang's choosing.
        is_refused = theirs is None or getattr(theirs.to_finish or theirs.finished_reason, "status_code", None) == 400
        if theirs is not None:
            request.namespace = theirs.extra_key, theirs.cache_salt
            request.text = list(theirs.origin_input_ids) if is_refused else request.text
        granted = None if is_refused else theirs.sampling_params.max_new_tokens
        owner = *op.key.namespace, op.lora
        options = op.ignore_eos, request.streams, op.reasoning
        # A prefill server computes one token, whatever the request asks for.
        asked = (
            (answer_to(turn.prompt, 1), False, 1)
            if self.role == "prefill"
            else (turn.answer, turn.stops, op.max_new_tokens)
        )
        self.log.note(traffic.Asked(name, *asked, granted, owner, *options))
        self.log.note(Enqueue(name, request.namespace, tuple(request.text), op.priority))
        if op.session and self.tags_sessions and not (request.streams or is_refused):
            self.log.note(JoinSession(name, op.session))

    def _allow_for_aborted_turns(self, request: Request) -> None:
        """A session may forget such a turn, or keep as much of it as its client has seen."""
        session = request.op.session
        for earlier in (it for it in self.requests.values() if session and it.op.session == session):
            prompt = (*earlier.turn.prompt, *earlier.received, *request.op.key.tokens)
            if earlier.ending == "abort" and request.streams and prompt == tuple(request.theirs.origin_input_ids):
                request.turn, request.text = turn_of(request.op, prompt, request.turn.stop_tokens), list(prompt)

    def hear(self, message: Message) -> None:
        if isinstance(message, io_struct.AbortReq):
            self._take(traffic.Sent(message.rid, (), "abort", (message.finished_reason or {}).get("message", "")))
        elif isinstance(message, io_struct.BatchTokenIDOutput):
            for index, (name, reason) in enumerate(zip(message.rids, message.finished_reasons, strict=True)):
                tokens, cached, tiers = release.output_row(message, index)
                ending, why = (reason["type"], reason.get("message") or "") if reason else (None, "")
                counts = {tier: count for tier, count in (tiers or {}).items() if isinstance(count, int)} or None
                # A decode server reports what the prefill server had cached too.
                own, by_tier = (None, None) if self.role == "decode" else (cached, counts)
                self._take(traffic.Sent(name, tuple(tokens), ending, why, own, by_tier))
        elif isinstance(message, io_struct.FlushCacheReqOutput):
            self.announce_all()
            self.log.note(traffic.Flushed(message.success))
        elif isinstance(message, _SWITCHES) and message.success:
            self.log.note(traffic.StorageSwitched())

    def _take(self, sent: traffic.Sent) -> None:
        request = self.requests[sent.request]
        self.announce_all()
        self.announce(sent.request)
        self.log.note(sent)
        request.received += sent.tokens
        request.ending = request.ending or sent.ending
        if sent.ending == "abort":
            self.log.note(Abort(sent.request))
