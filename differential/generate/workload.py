"""Random operations. A seed switches some kinds off and reweights the rest, so that cases differ in kind."""

import math
from dataclasses import dataclass, field
from random import Random
from typing import cast

from radixspec.differential.formats import operations as ops
from radixspec.differential.formats.config import Component, Config
from radixspec.models.state import Namespace

SESSIONS = ("s1", "s2")


@dataclass
class Workload:
    """Draws the next operation. It only guesses at the requests' states; a wrong guess is a no-op."""

    rng: Random
    config: Config
    texts: list[ops.Key] = field(default_factory=list)  # every sequence that may be cached
    running: dict[str, ops.Key] = field(default_factory=dict)
    waiting: dict[str, ops.Prompt] = field(default_factory=dict)
    holders: list[str] = field(default_factory=list)
    script: list[ops.Op] = field(default_factory=list)
    names: int = 0
    mid_prefill: bool = False

    def __post_init__(self) -> None:
        rng, config = self.rng, self.config
        weights = {
            self.admit: 8, self.decode: 5, self.finish: 5, self.abort: 0.7, self.retract: 0.7, self.arrive: 0.7,
            self.match: 2, self.lock: 1.2, self.unlock: 1.2, self.evict: 3, self.flush: 0.1, self.twins: 1,
            self.split_under_lock: 0.6,
        }  # fmt: skip
        if config.write_policy:
            weights |= {self.land: 2, self.poll: 2, self.settle: 2, self.evict_host: 1.2, self.demote_and_return: 3}
        if config.storage:
            weights |= {self.work: 2, self.wait: 0.3, self.break_storage: 0.7, self.store_and_return: 8}
        if config.linker:
            weights |= {self.land: 2, self.poll: 1, self.settle: 2, self.wait: 0.3, self.break_storage: 0.7}
            weights |= {self.store_and_return: 8}
        if config.unified:
            weights[self.poll] = 2  # an idle scheduler compacts the arena
        if config.sessions:
            weights[self.close] = 1.5
        self.moves = list(weights)
        self.weights = [
            weight * rng.choice([1, 2] if move == self.admit else [0, 0.5, 1, 1, 2]) for move, weight in weights.items()
        ]
        self.alphabet = rng.choice([2, 3, 5])
        self.namespaces: list[Namespace] = [(None, None)]
        if rng.random() < 0.3:
            self.namespaces += rng.sample([("a", None), ("b", None), (None, "s"), (None, "t"), ("a", "s")], 2)
        smallest_pool = min(config.full_pages, config.swa_pages)
        self.longest = config.page * min(rng.choice([3, 5, 8]), smallest_pool // 2) + 1

    def draw(self) -> ops.Op:
        while not self.script:
            self.rng.choices(self.moves, self.weights)[0]()
        return self.script.pop(0)

    def _tokens(self, count: int) -> tuple[int, ...]:
        # Large pages would never be shared if every token were free.
        stride = max(1, self.config.page // 2)
        return tuple(self.rng.randint(1, self.alphabet) if index % stride == 0 else 1 for index in range(count))

    def _length(self, limit: int) -> int:
        """Up to `limit`, often at or beside a page or window edge."""
        length = self.rng.randint(0, limit)
        if self.rng.random() < 0.5:
            edge = self.rng.choice([self.config.page, self.config.window or self.config.page])
            length = length // edge * edge + self.rng.choice([-1, 0, 0, 1])
        return max(0, min(length, limit))

    def _key(self) -> ops.Key:
        rng = self.rng
        extra_key, salt = rng.choice(self.namespaces)
        head: tuple[int, ...] = ()
        if self.config.media and self.texts and rng.random() < 0.3:
            # The same token ids with another image, which only the key's identity tells apart.
            base = rng.choice(self.texts)
            at = rng.randrange(len(base.tokens))
            swapped = tuple({2: 3, 3: 2}.get(token, token) for token in base.tokens[at:])
            return ops.Key(base.tokens[:at] + swapped, *base.namespace)
        if self.texts and rng.random() < 0.8:
            base = rng.choice(self.texts[-3:] if rng.random() < 0.5 else self.texts)
            head = base.tokens if rng.random() < 0.5 else base.tokens[: self._length(len(base.tokens))]
            if rng.random() < 0.85:
                extra_key, salt = base.namespace
        if len(head) > self.longest + self.config.page:
            head = head[: self._length(self.longest)]
        room = max(self.longest - len(head), 2)
        tail = self._tokens(rng.choice([1, self._length(room), self._length(room)]) if head else 1 + self._length(room))
        return ops.Key(head + tail, extra_key, salt)

    def _follow_up(self) -> ops.Key:
        if not self.texts or self.rng.random() < 0.25:
            return self._key()
        base = max(self.rng.choices(self.texts[-6:], k=2), key=lambda key: len(key.tokens))
        tail = self._tokens(self.rng.choice([1, 2, 1 + (self.config.window or 0)]))
        namespace = self.rng.choice([base.namespace] * 3 + self.namespaces[1:])
        kept = self.rng.choice([2 * self.longest] * 3 + [self._length(len(base.tokens))])
        return ops.Key(base.tokens[:kept] + tail, *namespace)

    def _prompt(self, key: ops.Key | None = None, ends: bool | None = None) -> ops.Prompt:
        self.names += 1
        priority = self.rng.randint(-1, 2) if self.config.policy == "priority" else 0
        ends = self.rng.random() < 0.35 if ends is None else ends
        session = self.rng.choice([None, *SESSIONS]) if self.config.sessions else None
        first_output = self.rng.randint(1, self.alphabet)
        return ops.Prompt(f"r{self.names}", key or self._key(), priority, first_output, ends, session)

    def _queue(self, prompt: ops.Prompt, matched: bool = False) -> None:
        self.waiting[prompt.request] = prompt
        self.script.append(ops.Arrive(prompt, matched))

    def _run(self, *prompts: ops.Prompt, chunk: int | None = None) -> None:
        prefetches = self.config.storage or self.config.linker not in (None, "layer_wise")
        if prefetches and self.config.prefetch_policy != "best_effort" and self.rng.random() < 0.85:
            # Admission waits for the storage lookup, which is usually a miss.
            fresh = [prompt for prompt in prompts if prompt.request not in self.waiting]
            self.script += [op for prompt in fresh for op in (ops.Arrive(prompt), ops.Work("query"))]
            if fresh:
                self.rng.choice([self.poll, self.settle])()
        self.script.append(ops.Admit(prompts, chunk))
        self.mid_prefill = chunk is not None
        for prompt in prompts:
            key = prompt.key
            self.texts.append(key)
            # It may be refused, so now and then it is offered again.
            if self.rng.random() < 0.25:
                self.waiting[prompt.request] = prompt
            else:
                self.waiting.pop(prompt.request, None)
            if not prompt.ends_at_prefill:
                self.running[prompt.request] = ops.Key((*key.tokens, prompt.first_output), *key.namespace)

    def _is_crowded(self) -> bool:
        config = self.config
        pages = sum(len(key.tokens) // config.page + 2 for key in self.running.values())
        states = (2 if config.mamba == "no_buffer" else 4) * (len(self.running) + 1) if config.mamba else 0
        short_of_pages = pages + self.longest // config.page > min(config.full_pages, config.swa_pages)
        return bool(self.running) and (len(self.running) >= config.rows or short_of_pages or states > config.states)

    def _amount(self) -> int:
        return self.rng.choice([1, 1, self.config.page + 1, 2 * self.config.page, 4 * self.config.page])

    def _rank(self) -> ops.Rank:
        return self.rng.choice([None, 0, 1]) if self.config.ranks > 1 else None

    def admit(self) -> None:
        rng = self.rng
        chunk = self.config.page * rng.randint(1, 3) if rng.random() < (0.6 if self.mid_prefill else 0.25) else None
        if self.mid_prefill and rng.random() < 0.5:
            self._run(chunk=chunk)
        elif self._is_crowded() and rng.random() < 0.8:
            self.finish()
        else:
            again = [prompt for prompt in self.waiting.values() if rng.random() < 0.5][:2]
            fresh = [self._prompt() for _ in range(rng.choice([0, 1] if again else [1, 1, 1, 2, 3]))]
            self._run(*again, *fresh, chunk=chunk)

    def twins(self) -> None:
        """Two requests compute the same tokens, so that the later one's slots are duplicates."""
        key = self._key()
        first, second = self._prompt(key), self._prompt(key)
        self._run(first, second)
        tokens = self._tokens(self._length(2 * (self.config.window or 1) + self.config.page))
        self._decode([first.request, second.request], tokens)

    def _decode(self, names: list[str], tokens: tuple[int, ...]) -> None:
        names = [name for name in names if name in self.running]
        if names and tokens:
            self.script.append(ops.Decode(tuple(names), tokens[: self.config.page + 6]))
        for name in names:
            key = self.running[name]
            self.running[name] = ops.Key(key.tokens + tokens[: self.config.page + 6], *key.namespace)

    def decode(self) -> None:
        names = [name for name in self.running if self.rng.random() < 0.7]
        count = self.rng.choice([1, 1, 2, self.config.page, (self.config.window or 2) + 1])
        self._decode(names, self._tokens(count))

    def finish(self) -> None:
        if self.running:
            name = self.rng.choice(list(self.running))
            self.texts.append(self.running.pop(name))
            drafts = self._tokens(self.rng.randint(1, 4)) if self.rng.random() < 0.15 else ()
            self.script.append(ops.Finish(name, drafts))

    def close(self) -> None:
        self.script.append(ops.Close(self.rng.choice(SESSIONS)))

    def abort(self) -> None:
        if names := [*self.running, *self.waiting]:
            name = self.rng.choice(names)
            self.running.pop(name, None)
            self.waiting.pop(name, None)
            self.script.append(ops.Abort(name))

    def retract(self) -> None:
        if self.running:
            name = self.rng.choice(list(self.running))
            self.waiting[name] = ops.Prompt(name, self.running.pop(name))
            self.script.append(ops.Retract(name))

    def arrive(self) -> None:
        again = self.waiting and self.rng.random() < 0.3
        prompt = self.rng.choice(list(self.waiting.values())) if again else self._prompt()
        self._queue(prompt, matched=self.rng.random() < 0.7)
        if self.config.mamba and self.rng.random() < 0.5:
            # Its match goes stale while it waits.
            self.script.append(ops.Evict(mamba=self.rng.choice([1, self.config.states])))
            self._run(prompt)

    def match(self) -> None:
        self.script.append(ops.Match(self._key()))

    def lock(self) -> None:
        self.names += 1
        self.holders.append(f"h{self.names}")
        host = bool(self.config.write_policy) and self.rng.random() < 0.5
        skip_state = bool(self.config.mamba) and not host and self.rng.random() < 0.3
        self.script.append(ops.Lock(self.holders[-1], self._key(), host, skip_state))

    def split_under_lock(self) -> None:
        """Both halves of a locked node must outlast an eviction of everything else."""
        if not self.texts:
            return
        rng, config, key = self.rng, self.config, self.rng.choice(self.texts[-3:])
        host = bool(config.write_policy) and rng.random() < 0.6
        if host:
            self._leave_device(thoroughly=True)
        self.names += 1
        self.holders.append(f"h{self.names}")
        head = ops.Key(key.tokens[: len(key.tokens) - config.page * rng.randint(1, 3)], *key.namespace)
        component = self._component()
        everything = config.full_pages * config.page
        eviction = ops.EvictHost(component, everything) if host else ops.Evict(**{component: everything})
        self.script += [ops.Lock(self.holders[-1], key, host), ops.Match(head), eviction]

    def unlock(self) -> None:
        if self.holders:
            holder = self.rng.choice(self.holders)
            window_only = bool(self.config.window) and self.rng.random() < 0.5
            if not window_only:
                self.holders.remove(holder)
            self.script.append(ops.Unlock(holder, window_only))

    def evict(self) -> None:
        components = self.config.settings().components
        chosen = self.rng.sample(components, self.rng.choice([1, 1, 1, len(components)]))
        amounts = {name: self.rng.randint(1, 2) if name == "mamba" else self._amount() for name in chosen}
        self.script.append(ops.Evict(**amounts))

    def flush(self) -> None:
        self.running.clear()
        self.waiting.clear()
        self.holders.clear()
        self.script.append(ops.Flush())

    def land(self) -> None:
        self.script.append(ops.Land(self._rank()))
        if self.rng.random() < 0.6:
            self.poll()

    def poll(self) -> None:
        self.script.append(ops.Poll())

    def settle(self) -> None:
        self.script.append(ops.Settle())

    def evict_host(self) -> None:
        self.script.append(ops.EvictHost(self._component(), self._amount()))

    def _component(self, *likelier: str) -> Component:
        return cast(Component, self.rng.choice([*likelier, *self.config.settings().components]))

    def work(self) -> None:
        worker: ops.Worker = self.rng.choice(["query", "read", "sync", "write"])
        self.script.append(ops.Work(worker, self._rank()))
        if self.rng.random() < 0.5:
            self.poll()

    def wait(self) -> None:
        self.script.append(ops.Wait(self._rank()))

    def break_storage(self) -> None:
        if self.rng.random() < 0.4:
            self.script.append(ops.LosePage(self.rng.randrange(32), self._rank()))
        else:
            self.script.append(ops.FailStorage(self.rng.choice(["read", "write"]), self.rng.randrange(4), self._rank()))

    def _leave_device(self, thoroughly: bool) -> None:
        if not self.texts:
            self._run(self._prompt())
        while self.running and (thoroughly or self.rng.random() < 0.7):
            self.finish()
        everything = self.config.full_pages * self.config.page
        component = "full" if thoroughly else self.rng.choice(["full", *self.config.settings().components])
        amount = everything if thoroughly else self.rng.choice([everything, self._amount()])
        self.script += [ops.Settle(), ops.Evict(**{component: amount})]

    def demote_and_return(self) -> None:
        """Push prefixes to the host and ask for one again, at times from two requests in one batch."""
        self._leave_device(thoroughly=self.rng.random() < 0.3)
        key = self._follow_up()
        self._run(*(self._prompt(key) for _ in range(self.rng.choice([1, 1, 2]))))
        # While that load is in flight, another request wants a part of its path.
        heads = [text for text in self.texts if 0 < len(text.tokens) < len(key.tokens) - 1]
        heads = [text for text in heads if key.tokens[: len(text.tokens) - 1] == text.tokens[:-1]]
        if heads and self.rng.random() < 0.6:
            self._run(self._prompt(ops.Key(self.rng.choice(heads).tokens + self._tokens(1), *key.namespace)))

    def store_and_return(self) -> None:
        """Leave prefixes in storage alone, then take a prefetch some way or all the way."""
        rng = self.rng
        if self.config.ranks > 1 and rng.random() < 0.4:
            self.script.append(ops.FailStorage("write", rng.randrange(2), rng.choice([0, 1])))
        self._leave_device(thoroughly=rng.random() < 0.7)
        self.settle()
        if not (self.config.buffer_only or self.config.linker):
            component = self._component("full", "full")
            host_tokens = math.ceil(self.config.full_pages * self.config.page * self.config.host_ratio)
            self.script.append(ops.EvictHost(component, rng.choice([host_tokens, host_tokens, self._amount()])))
        if rng.random() < 0.2 * self.config.ranks:
            self.break_storage()
        prompt = self._prompt(self._follow_up())
        self._queue(prompt)
        if self.config.prefetch_policy == "timeout" and rng.random() < 0.3:
            # The deadline runs from the first time that the request is found waiting.
            self.script += [ops.Admit((prompt,)), ops.Wait(self._rank()), ops.Poll()]
        elif rng.random() < 0.55:
            self.settle()
        else:
            stages: list[ops.Op] = [
                ops.Work("query"),
                ops.Poll(),
                ops.Land() if self.config.linker else ops.Work("read"),
                ops.Work("sync"),
                ops.Poll(),
                ops.Settle(),
            ]
            cut = rng.randint(0, len(stages))
            self.script += stages[:cut]
            if rng.random() < 0.4:
                # Another request computes some of what is being fetched.
                head = prompt.key.tokens[: 1 + self._length(len(prompt.key.tokens))]
                self._run(self._prompt(ops.Key(head + self._tokens(1), *prompt.key.namespace)))
            else:
                rng.choice([self.abort, self.wait, self.break_storage, self.evict])()
            self.script += stages[cut : rng.randint(cut, len(stages))]
        self._run(prompt)
