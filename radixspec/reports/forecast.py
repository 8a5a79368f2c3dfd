"""`radixspec capacity`: what a Mamba pool sizing keeps, and what would keep more."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace

from radixspec.differential.errors import CannotCheck
from radixspec.differential.formats.config import MAX_POOL_TOKENS
from radixspec.models.serving import capacity
from radixspec.models.serving.capacity import Sizing, Survivors
from radixspec.options import CapacityOptions

MOST_CHUNKS = 100_000
MOST_CHAINS = 50_000
MOST_VERIFIED_SLOTS = 1 << 20
ADMISSION_RESERVE = 3  # the scheduler admits a prompt only if this many tokens more are free
NO_CHUNKING = -1
_MOST_CHAINS_NAMED = 8


def sizing_of(options: CapacityOptions) -> Sizing:
    chunk, tokens = options.chunked_prefill_size, options.chain_tokens
    if chunk == 0:
        raise CannotCheck("--chunked-prefill-size is 0. Give a positive size, or -1 for no chunking.")
    sizing = Sizing(
        pool_tokens=options.max_total_tokens,
        chunk=tokens if chunk == NO_CHUNKING else chunk,
        slots=options.max_mamba_cache_size,
        level=options.hybrid_cache_checkpoints_level,
        policy=options.radix_eviction_policy,
        chains=options.chains,
        chain_tokens=tokens,
    )
    if tokens + ADMISSION_RESERVE > sizing.pool_tokens:
        raise CannotCheck(
            f"a chain of {tokens:,} tokens is never admitted to a pool of {sizing.pool_tokens:,}. "
            f"Raise --max-total-tokens to {tokens + ADMISSION_RESERVE}, or lower --chain-tokens."
        )
    if (chunks := sizing.chains * -(-tokens // sizing.chunk)) > MOST_CHUNKS:
        raise CannotCheck(
            f"the workload has {chunks:,} chunks, and the limit is {MOST_CHUNKS:,}. "
            "Lower --chains or raise --chunked-prefill-size."
        )
    if options.verify and (sizing.pool_tokens > MAX_POOL_TOKENS or sizing.slots > MOST_VERIFIED_SLOTS):
        raise CannotCheck(
            f"--verify builds real pools, of at most {MAX_POOL_TOKENS:,} tokens and {MOST_VERIFIED_SLOTS:,} slots. "
            "Scale the sizing down, or leave --verify out."
        )
    return sizing


@dataclass
class Forecast:
    sizing: Sizing
    found: Survivors
    best: Survivors  # with a slot for every state
    fewest_slots: int
    smallest_chunk: int | None
    at_level_3: Forecast | None

    @property
    def slots_suffice(self) -> bool:
        return not capacity.falls_short(self.found, self.best)

    def chains_hitting_less_than(self, lengths: list[int]) -> list[int]:
        return [
            chain
            for chain, (hit, length) in enumerate(zip(self.found.repeat_hits, lengths, strict=True), 1)
            if hit < length
        ]

    @property
    def chains_losing_repeats(self) -> list[int]:
        return self.chains_hitting_less_than([self.sizing.chain_tokens] * self.sizing.chains)

    def as_json(self) -> dict[str, object]:
        return {
            "tier": "device",
            "sizing": asdict(self.sizing),
            "branch_point": self.sizing.branch_point,
            **self.found._asdict(),
            "branch_hit_with_every_state": self.best.branch_hit,
            "chains_losing_repeats": self.chains_losing_repeats,
            "lost_tokens": self.found.lost_tokens,
            "slots_suffice": self.slots_suffice,
            "fewest_slots": self.fewest_slots,
            "smallest_chunk": self.smallest_chunk,
            "at_level_3": self.at_level_3 and self.at_level_3.as_json(),
        }

    def lines(self) -> list[str]:
        sizing, found = self.sizing, self.found
        resident = min(found.resident[0], sizing.branch_point)
        stateless = self.chains_hitting_less_than(found.resident)
        return [
            f"branch    from token {sizing.branch_point:,} of the oldest chain hits {found.branch_hit:,} tokens; "
            f"KV is resident for {resident:,}",
            f"repeats   chains that lose even an exact repeat: {_named(self.chains_losing_repeats)}"
            + (f" (for lack of a state: {_named(stateless)})" if stateless else ""),
            f"lost      {found.lost_tokens:,} of {sum(found.resident):,} resident KV tokens, for lack of a state",
            *self._advice(),
            "scope     the device tier only, at page size 1, with one request at a time",
        ]

    def _advice(self) -> list[str]:
        if self.slots_suffice:
            lines = [f"slots     {self.sizing.slots:,} suffice; the fewest that do is {self.fewest_slots:,}"]
        else:
            chunk = f" or --chunked-prefill-size {self.smallest_chunk}" if self.smallest_chunk else ""
            lines = [f"remedy    --max-mamba-cache-size {self.fewest_slots}{chunk}"]
        if other := self.at_level_3:
            lines.append(
                "level     2 keeps no state inside a chain. With --hybrid-cache-checkpoints-level 3 and "
                f"{other.fewest_slots:,} slots or more, the branch hits {other.best.branch_hit:,}"
            )
        return lines


def _named(chains: list[int]) -> str:
    more = len(chains) - _MOST_CHAINS_NAMED
    return (", ".join(map(str, chains[:_MOST_CHAINS_NAMED])) or "none") + (f" and {more:,} more" if more > 0 else "")


def forecast(sizing: Sizing) -> Forecast:
    found, best = capacity.simulate(sizing), capacity.simulate(capacity.with_every_state(sizing))
    per_chunk = sizing.level >= 3
    chunk = capacity.smallest_chunk(sizing) if per_chunk and capacity.falls_short(found, best) else None
    at_level_3 = None if per_chunk else forecast(replace(sizing, level=3))
    return Forecast(sizing, found, best, capacity.fewest_slots(sizing), chunk, at_level_3)
