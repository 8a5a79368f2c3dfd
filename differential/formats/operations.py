"""Operations: plain data that names requests, never slots or nodes.

An operation that does not apply, such as finishing an unknown request, does nothing. So a case
stays valid whichever operations are deleted from it.
"""

from typing import Annotated, Literal

from msgspec import Meta

from radixspec.models.state import Namespace

from .config import MAX_POOL_TOKENS, MOST_RANKS, Component, Record, Size

# SGLang takes larger ids for media placeholders.
VOCABULARY = 100_000
Token = Annotated[int, Meta(ge=0, lt=VOCABULARY)]
Tokens = Annotated[tuple[Token, ...], Meta(max_length=MAX_POOL_TOKENS)]
Name = Annotated[str, Meta(min_length=1, max_length=64)]
Count = Annotated[int, Meta(ge=0, le=MAX_POOL_TOKENS)]
Rank = Annotated[int, Meta(ge=0, lt=MOST_RANKS)] | None  # it wraps around. None: every rank
Worker = Literal["query", "read", "sync", "write"]


class Key(Record, frozen=True):
    tokens: Tokens
    extra_key: Name | None = None
    salt: Name | None = None

    @property
    def namespace(self) -> Namespace:
        return self.extra_key, self.salt


class Prompt(Record, frozen=True):
    request: Name
    key: Key
    priority: Annotated[int, Meta(ge=-1000, le=1000)] = 0
    first_output: Token = 1
    ends_at_prefill: bool = False
    session: Name | None = None


class Operation(Record, frozen=True, tag_field="op"):
    pass


class Admit(Operation, frozen=True, tag="admit"):
    """One prefill batch: the request in mid-prefill, if any, then these. A known name is matched again."""

    prompts: tuple[Prompt, ...] = ()
    chunk: Size | None = None


class Arrive(Operation, frozen=True, tag="arrive"):
    """A request joins the queue, which starts its prefetch. With `matched` it is looked up but passed over."""

    prompt: Prompt
    matched: bool = False


class Decode(Operation, frozen=True, tag="decode"):
    """One decode batch per token. Requests are retracted if memory runs out."""

    requests: tuple[Name, ...]
    tokens: Tokens


class Finish(Operation, frozen=True, tag="finish"):
    request: Name
    past_stop: Annotated[tuple[Token, ...], Meta(max_length=64)] = ()  # accepted draft tokens after the stop token


class Close(Operation, frozen=True, tag="close"):
    session: Name


class Abort(Operation, frozen=True, tag="abort"):
    request: Name


class Retract(Operation, frozen=True, tag="retract"):
    request: Name


class Match(Operation, frozen=True, tag="match"):
    key: Key


class Lock(Operation, frozen=True, tag="lock"):
    holder: Name
    key: Key
    host: bool = False
    skip_state: bool = False


class Unlock(Operation, frozen=True, tag="unlock"):
    holder: Name
    window_only: bool = False


class Evict(Operation, frozen=True, tag="evict"):
    full: Count = 0
    swa: Count = 0
    mamba: Count = 0
    short_swa: Count = 0


class Flush(Operation, frozen=True, tag="flush"):
    """Abort everything, wait for the transfers, and reset the cache. Storage is kept."""


class EvictHost(Operation, frozen=True, tag="evict_host"):
    component: Component = "full"
    count: Size = 1


class Land(Operation, frozen=True, tag="land"):
    """The oldest copy to the host, or to or from the linked store, moves its bytes."""

    rank: Rank = None


class Poll(Operation, frozen=True, tag="poll"):
    """The scheduler looks at its acks and its storage queues."""


class Work(Operation, frozen=True, tag="work"):
    """A storage worker handles one item."""

    worker: Worker
    rank: Rank = None


class Settle(Operation, frozen=True, tag="settle"):
    """Land, work and poll until nothing moves."""


class Wait(Operation, frozen=True, tag="wait"):
    """The clock passes every prefetch deadline."""

    rank: Rank = None


class FailStorage(Operation, frozen=True, tag="fail_storage"):
    """One page's read or write fails, after `after` have succeeded."""

    access: Literal["read", "write"]
    after: Count = 0
    rank: Rank = None


class LosePage(Operation, frozen=True, tag="lose_page"):
    index: Count = 0  # into the stored pages, by name, wrapping around
    rank: Rank = None


class Release(Operation, frozen=True, tag="release"):
    """Abort every request, drop every lock and settle. The runner ends each case with this."""


class Drain(Operation, frozen=True, tag="drain"):
    """Evict everything, one victim at a time, which shows hidden order and leaks."""


class Generate(Operation, frozen=True, tag="generate"):
    """A client sends a request. Its answer follows from its prompt, so a case can say where that ends."""

    request: Name
    key: Key
    max_new_tokens: Count = 1
    stop_after: Size | None = None  # the token at this place of its answer is its stop token
    ignore_eos: bool = False
    extends: Name | None = None  # its prompt starts with that request's prompt and answer
    without_last: Count = 0  # of those, so many tokens are left out
    priority: Annotated[int, Meta(ge=-1000, le=1000)] = 0
    lora: Name | None = None
    session: Name | None = None  # one that is open, or else a tag for --enable-session-radix-cache
    reasoning: bool = False  # all of its answer is thinking
    accepts: Annotated[tuple[Count, ...], Meta(max_length=64)] = ()  # drafts in each step, in turn. Empty: all


class Iterate(Operation, frozen=True, tag="iterate"):
    """The scheduler's loop goes round. Before each round all copies land and storage does its work, unless `held`."""

    times: Size = 1
    held: bool = False
    rank: Rank = None  # the only one that is held


class Transfer(Operation, frozen=True, tag="transfer"):
    """What a prefill server has sent, and what either server has told the other, arrives."""

    rank: Rank = None


class FailTransfer(Operation, frozen=True, tag="fail_transfer"):
    """One chunk on its way to the decode server is lost, after `after` have arrived."""

    after: Count = 0
    rank: Rank = None


class Open(Operation, frozen=True, tag="open"):
    session: Name
    streaming: bool = False


class Pause(Operation, frozen=True, tag="pause"):
    retract: bool = False


class Resume(Operation, frozen=True, tag="resume"):
    pass


class Attach(Operation, frozen=True, tag="attach"):
    """The file backend."""


class Detach(Operation, frozen=True, tag="detach"):
    pass


_Common = Close | Abort | Flush | Land | Work | Settle | Wait | FailStorage | LosePage | Release | Drain
DirectedOp = _Common | Admit | Arrive | Decode | Finish | Retract | Match | Lock | Unlock | Evict | EvictHost | Poll
ServedOp = _Common | Generate | Iterate | Open | Pause | Resume | Attach | Detach | Transfer | FailTransfer
Op = DirectedOp | ServedOp
ENDING: tuple[Op, ...] = (Release(), Drain())
