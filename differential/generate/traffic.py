"""Random traffic for a launch. A seed switches some kinds off and reweights the rest, so that cases differ in kind."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from random import Random

from msgspec.structs import replace

from radixspec.differential.formats import operations as ops
from radixspec.differential.formats.case import Case, make_case
from radixspec.differential.formats.config import TIERS
from radixspec.differential.formats.conversation import Conversation
from radixspec.differential.formats.launch import Launch

from .deployments import draw_deployment
from .launches import draw_launch


@dataclass
class Traffic:
    """Draws the next operation. It does not know how far the server has got; a wrong guess is a no-op."""

    rng: Random
    launch: Launch
    conversation: Conversation = field(default_factory=Conversation)
    sent: list[ops.Generate] = field(default_factory=list)
    script: list[ops.Op] = field(default_factory=list)
    names: int = 0

    def __post_init__(self) -> None:
        rng, flags, config = self.rng, self.launch.flags, self.launch.config()
        self.page, self.pool = config.page, flags.max_total_tokens * (flags.dcp_size or 1)
        self.window_pool = int(self.pool * (flags.swa_full_tokens_ratio or 1)) if config.window else self.pool
        self.grid = math.lcm(config.page, config.track_interval, config.state_chunk)
        self.chunk = chunk = max(flags.chunked_prefill_size or 0, 0)
        self.edges = [edge for edge in (config.page, chunk, config.window, self.grid) if edge]
        weights = {
            self.request: 6, self.iterate: 5, self.abort: 1.5, self.settle: 1, self.twins: 0.7, self.crowd: 1,
            self.squeeze: 2, self.interrupt: 2, self.prefill_beside_a_decode: 1.5,
            self.end_and_follow: 2, self.giant: 0.7, self.pause: 0.6, self.flush: 0.2, self.session: 0.7,
        }  # fmt: skip
        if flags.enable_priority_scheduling:
            weights[self.outrank] = 3 if self.launch.processes == 1 else 8
        if config.window:
            weights[self.beside_its_hit] = 1.5
        if config.sessions:
            weights[self.close] = 1.5
        if config.write_policy:
            weights |= {self.push_out_and_return: 5, self.land: 0.5, self.switch_storage: 0.15}
        if config.storage:
            weights |= {self.work: 0.7, self.break_storage: 0.7, self.fetch: 4}
        if self.launch.decode:
            weights |= {self.break_a_transfer: 1.5, self.return_together: 3, self.pause: 0, self.session: 0}
        if self.launch.processes > 1:
            weights[self.switch_storage] = 0
        if flags.pp_size or flags.speculative_algorithm:
            weights[self.session] = 0
        self.moves = list(weights)
        self.weights = [
            weight * rng.choice([1, 2] if move in (self.request, self.iterate) else [0, 1, 1, 2])
            for move, weight in weights.items()
        ]
        self.longest = max(min(self.pool // rng.choice([3, 4, 6]), 6 * self.grid + 6), 3)
        self.is_held = rng.choice([0, 0.3, 0.8]) * bool(config.write_policy or self.launch.decode)
        self.has_owners = rng.random() < 0.35

    def draw(self) -> ops.Op:
        while not self.script:
            self.rng.choices(self.moves, self.weights)[0]()
        return self._for_the_deployment(self.script.pop(0))

    def _for_the_deployment(self, op: ops.Op) -> ops.Op:
        """Ranks differ in when things land and fail, and requests in how good their drafts are."""
        rng, processes, drafts = self.rng, self.launch.processes, self.launch.flags.speculative_num_steps
        if isinstance(op, ops.Generate) and drafts:
            return replace(op, accepts=tuple(rng.randint(0, drafts) for _ in range(rng.randint(0, 3))))
        is_timed = isinstance(op, ops.Land | ops.Work | ops.FailStorage | ops.Wait | ops.Transfer | ops.FailTransfer)
        if processes > 1 and (is_timed or (isinstance(op, ops.Iterate) and op.held)) and rng.random() < 0.7:
            return replace(op, rank=rng.randrange(processes))
        return op

    def _up_to_an_edge(self, start: int, most: int) -> int:
        """A count of at least 1. Most end within two of a page, chunk, window or track boundary."""
        count = self.rng.randint(1, max(most, 1))
        if self.rng.random() < 0.7:
            edge = self.rng.choice(self.edges)
            count = (start + count) // edge * edge + self.rng.choice([-1, -1, 0, 0, 1, 2]) - start
        return count if count >= 1 else self.rng.randint(1, 2)

    def _draft(self, extends: ops.Generate | None = None, whole: bool = False) -> ops.Generate:
        rng, flags = self.rng, self.launch.flags
        if extends is None and self.sent and rng.random() < 0.65:
            extends = rng.choice(self.sent[-3:] if rng.random() < 0.5 else self.sent)
        text = self._length_of(extends) if extends else 0
        kept = text if whole or rng.random() < 0.6 else rng.randint(0, text)
        kept = min(kept, self.pool // 2 + self.page * whole)
        tail = tuple(rng.randint(1, 3) for _ in range(self._up_to_an_edge(kept, max(self.longest - kept, 3))))
        key, lora = replace(extends.key, tokens=tail) if extends else ops.Key(tail), extends.lora if extends else None
        if self.has_owners and rng.random() < 0.4:
            key, lora = (
                ops.Key(tail, rng.choice([None, None, "a"]), rng.choice([None, "s", "t"])),
                rng.choice([None, "x", "y"]),
            )
        length = self._up_to_an_edge(kept + len(tail), rng.choice([2, 5, min(self.longest, 12)]))
        stops = rng.random() < 0.4
        self.names += 1
        return ops.Generate(
            f"r{self.names:03}",
            key,
            max_new_tokens=length + rng.choice([0, 1, 4, 9]) * stops if rng.random() < 0.98 else 0,
            stop_after=length if stops else None,
            ignore_eos=not stops and rng.random() < 0.3,
            extends=extends.request if extends and kept else None,
            without_last=text - kept if kept else 0,
            priority=rng.randint(0, 3)
            if flags.enable_priority_scheduling or flags.radix_eviction_policy == "priority"
            else 0,
            lora=lora,
            session=rng.choice([None, "s1", "s2"]) if flags.enable_session_radix_cache else None,
            reasoning=flags.strip_thinking_cache and rng.random() < 0.7,
        )

    def _length_of(self, op: ops.Generate) -> int:
        turn = self.conversation.turns[op.request]
        return len(turn.prompt) + len(turn.answer)

    def _send(self, op: ops.Generate) -> ops.Generate:
        self.conversation.add(op)
        self.sent.append(op)
        self.script.append(op)
        return op

    def _fresh(self, tokens: int, max_new_tokens: int) -> ops.Generate:
        draft = self._draft()
        key = replace(draft.key, tokens=(3 + self.names % 500, *[1] * (max(tokens, 1) - 1)))
        return replace(draft, key=key, extends=None, without_last=0, max_new_tokens=max_new_tokens, stop_after=None)

    def request(self) -> None:
        self._send(self._draft())

    def iterate(self) -> None:
        self.script.append(ops.Iterate(self.rng.choice([1, 1, 2, 3, 5]), self.rng.random() < self.is_held))

    def settle(self) -> None:
        self.script.append(ops.Settle())

    def abort(self) -> None:
        if self.sent:
            self.script.append(ops.Abort(self.rng.choice(self.sent[-3:]).request))

    def twins(self) -> None:
        first = self._send(self._draft())
        self._send(replace(first, request=self._draft().request))

    def crowd(self) -> None:
        """Several requests whose answers do not fit together, so that some wait or are retracted."""
        count = self.rng.randint(2, self.launch.flags.max_running_requests + 1)
        share = self.window_pool // min(count, self.launch.flags.max_running_requests)
        answer = min(self.rng.randint(share // 4, share // 2 + 1), 14) + 1
        for _ in range(count):
            self._send(self._fresh(share - answer + self.rng.randint(-2, 4), answer))
            if self.rng.random() < 0.3:
                self.iterate()
        self.iterate()

    def squeeze(self) -> None:
        """Each request fits beside what is reckoned for those before it. Their whole answers do not fit."""
        flags = self.launch.flags
        count, reckoned = (
            min(flags.max_running_requests, self.rng.randint(2, 3)),
            0.7 * (flags.schedule_conservativeness or 1),
        )
        answer = min(self.rng.randint(5, 9) + 2 * self.page, self.pool // (count + 1))
        prompts = self.pool - int(answer * (1 + min(reckoned, 1) * (count - 1))) - self.page * (count + 1) - 1
        for _ in range(count if prompts > 0 else 0):
            self._send(replace(self._fresh(prompts // count - self.rng.randint(0, 1), answer), ignore_eos=False))
            self.script.append(ops.Iterate(1 + prompts // count // (self.chunk or self.pool)))
        self.script.append(ops.Iterate(self.rng.randint(1, answer)))

    def interrupt(self) -> None:
        """An abort in any round of a request's life, and then a request for what it may have left."""
        first = self._send(replace(self._draft(), max_new_tokens=6))
        self.script += [ops.Iterate(self.rng.randint(1, 4), self.rng.random() < self.is_held), ops.Abort(first.request)]
        self._send(self._draft(first))

    def prefill_beside_a_decode(self) -> None:
        self._send(self._fresh(self._up_to_an_edge(0, 2 * self.grid), self.rng.randint(4, 8)))
        self.script.append(ops.Iterate(self.rng.randint(1, 2)))
        long = self._send(
            self._fresh(self._up_to_an_edge(0, min(3 * self.chunk or self.longest, self.window_pool // 2)), 2)
        )
        self.script.append(ops.Iterate(4))
        self._send(self._draft(long))

    def end_and_follow(self) -> None:
        """A request stops near a boundary, and the next one goes on from there."""
        first = self._draft()
        length = self._up_to_an_edge(self._prompt_length(first), 2 * self.grid + 2)
        self._send(replace(first, max_new_tokens=length + 3, stop_after=length, ignore_eos=False))
        self.settle()
        self._send(self._draft(first, whole=True))

    def _prompt_length(self, op: ops.Generate) -> int:
        return len(self.conversation.add(op).prompt)

    def giant(self) -> None:
        """One request that needs nearly all of a pool, by its prompt or by its answer."""
        rng, size = self.rng, self.rng.choice([self.pool, self.window_pool]) - self.rng.randint(0, 2 * self.page + 4)
        prompt = rng.choice([rng.randint(1, size), size - rng.randint(0, 6)])
        self._send(replace(self._fresh(prompt, size - prompt + 1), stop_after=3, ignore_eos=rng.random() < 0.5))
        if size - prompt > 24:
            self.script += [ops.Iterate(3), ops.Abort(self.sent[-1].request)] * (rng.random() < 0.7)

    def beside_its_hit(self) -> None:
        """A request whose hit and whose new tokens each take much of the window's pool."""
        rng, pool = self.rng, self.window_pool
        length = rng.randint(pool // 2, pool * 4 // 5)
        first = self._send(self._fresh(length, 1))
        self.settle()

        def branch(without_last: int, tail: int, token: int) -> None:
            key = replace(first.key, tokens=(token,) * max(tail, 1))
            self._send(
                replace(self._fresh(1, 1), key=key, lora=first.lora, extends=first.request, without_last=without_last)
            )

        if self.launch.flags.enable_hierarchical_cache and rng.random() < 0.7:
            # The end of the hit goes to the host, and its start stays.
            branch(rng.randint(2, length // 3 + 2), pool - length + rng.randint(-4, 2), 3)
            self.settle()
            branch(rng.randint(0, 2), rng.randint(1, pool // 2), 2)
        else:
            branch(rng.randint(0, length // 3), pool - length + rng.randint(-3, 6), 2)

    def outrank(self) -> None:
        """An urgent request meets a server that is full of others."""
        low, high = (3, 0) if self.launch.flags.schedule_low_priority_values_first else (0, 3)
        if self.launch.processes > 1 and self.rng.random() < 0.7:
            return self._outrank_several(low, high)
        for _ in range(min(self.launch.flags.max_running_requests, 4)):
            draft = self._fresh(self.rng.randint(1, self.window_pool // 5), 8)
            self._send(replace(draft, priority=self.rng.choice([low, low, 1, 2])))
        self.script.append(ops.Iterate(self.rng.randint(1, 4)))
        self._send(replace(self._fresh(self.rng.randint(1, self.window_pool * 2 // 3), 2), priority=high))
        self.iterate()

    def _outrank_several(self, low: int, high: int) -> None:
        """Preemption counts only on what is set aside for answers. Ranks must agree on the order of the victims."""
        count = self.launch.flags.max_running_requests
        answer = min(self.page + 8, self.pool // count - self.page - 2)
        self.settle()
        for _ in range(count):
            self._send(replace(self._fresh(1, max(answer, 4)), priority=low, ignore_eos=True))
        self.script.append(ops.Iterate(2))
        urgent = self._fresh(1, max(self.pool - count * max(self.page, 2) - self.page - 3, 1))
        self._send(replace(urgent, priority=high, stop_after=2, ignore_eos=False))
        self.iterate()

    def pause(self) -> None:
        self.script += [ops.Pause(self.rng.random() < 0.75), ops.Iterate()]
        self.rng.choice([self.iterate, self.flush, self.abort, self.request])()
        self.script.append(ops.Resume())

    def flush(self) -> None:
        self.script += [*[ops.Settle()] * (self.rng.random() < 0.5), ops.Flush()]

    def session(self) -> None:
        """A few turns of one session, with other traffic between them."""
        name = f"c{self.names}"
        self.script.append(
            ops.Open(name, streaming=self.rng.random() < (0.1 if self.launch.flags.hicache_storage_backend else 0.7))
        )
        for _ in range(self.rng.randint(2, 3)):
            self._send(
                replace(
                    self._fresh(self._up_to_an_edge(0, self.longest // 2), self.rng.randint(1, 5)),
                    session=name,
                    lora=None,
                    key=ops.Key((1, 2) * self.rng.randint(1, 3)),
                    stop_after=self.rng.choice([None, 1, 2, 3]),
                )
            )
            self.iterate()
            self.rng.choice([self.abort, self.pause, self.request, self.iterate, self.iterate])()
            self.settle()
        self.script += [ops.Close(name)] * (self.rng.random() < 0.8)

    def close(self) -> None:
        self.script.append(ops.Close(self.rng.choice(["s1", "s2"])))

    def _push_out(self, tokens: int) -> ops.Generate:
        """A long request is served, and then others that take its place."""
        first = self._send(self._fresh(self.rng.randint(min(12, self.window_pool // 2), self.window_pool * 2 // 3), 2))
        self.settle()
        size = self.window_pool * 2 // 3
        for _ in range(min(math.ceil(tokens / size), 4)):
            self._send(self._fresh(size, 1))
        return first

    def push_out_and_return(self) -> None:
        first = self._push_out(self.rng.choice([self.pool, self.pool, self.window_pool]) * 3 // 4)
        self.rng.choice([self.settle, self.settle, self.iterate])()
        if self.rng.random() < 0.5:
            # It ends while a further step of it runs, and the load-back may take its slots.
            self._send(replace(self._fresh(self.window_pool // 2, 4), stop_after=2, ignore_eos=False))
            self.script.append(ops.Iterate(self.rng.randint(2, 3) + self.window_pool // 2 // (self.chunk or self.pool)))
        for _ in range(self.rng.choice([1, 1, 2])):
            self._send(self._draft(first, whole=self.rng.random() < 0.7))
        self.iterate()

    def fetch(self) -> None:
        """A prefix is left in storage alone, and its prefetch gets some way or all the way."""
        first = self._push_out(0)
        self.script += [ops.Settle(), ops.Flush(), ops.Iterate()]
        if self.rng.random() < 0.3:
            self._send(replace(self._draft(first), without_last=self._length_of(first) // 2))
            self.settle()
        self._send(self._draft(first, whole=True))
        if self.rng.random() < 0.6:
            self.script += [ops.Iterate(self.rng.randint(1, 3)), ops.Iterate(held=True)][self.rng.randint(0, 1) :]
            self.rng.choice([self.abort, self.abort, self.work, self.break_storage, self.request, self.pause])()
        self.iterate()

    def return_together(self) -> None:
        """Two requests for one prefix that has left the device, in one batch."""
        first = self._push_out(self.pool)
        self.settle()
        for _ in range(2):
            self._send(replace(self._draft(first, whole=True), max_new_tokens=2, stop_after=None))
        self.iterate()

    def break_a_transfer(self) -> None:
        self.script.append(ops.FailTransfer(self.rng.randrange(3)) if self.rng.random() < 0.7 else ops.Transfer())

    def land(self) -> None:
        self.script.append(ops.Land())

    def work(self) -> None:
        worker: ops.Worker = self.rng.choice(["query", "read", "sync", "write"])
        self.script.append(ops.Wait() if self.rng.random() < 0.3 else ops.Work(worker))

    def break_storage(self) -> None:
        failure = ops.FailStorage(self.rng.choice(["read", "write"]), self.rng.randrange(4))
        self.script.append(failure if self.rng.random() < 0.7 else ops.LosePage(self.rng.randrange(32)))

    def switch_storage(self) -> None:
        self.script += [ops.Settle(), ops.Detach(), ops.Iterate()]
        self.request()
        self.script += [ops.Settle(), ops.Attach(), ops.Iterate()]
        self.fetch()


def generate_served(seed: int, tiers: tuple[str, ...] = TIERS, deployment: str | None = None) -> Case:
    rng = Random(f"{deployment or 'served'} {seed}")
    traffic = Traffic(rng, draw_deployment(rng, deployment, tiers) if deployment else draw_launch(rng, tiers))
    drawn = [traffic.draw() for _ in range(rng.choice([6, 10, 16] if traffic.launch.processes == 1 else [4, 6, 9]))]
    drawn += [traffic.draw() for _ in range(len(traffic.script))]
    streams = any(isinstance(op, ops.Open) and op.streaming for op in drawn)
    flags = replace(traffic.launch.flags, enable_streaming_session=streams)
    return make_case(replace(traffic.launch, flags=flags), *drawn)
