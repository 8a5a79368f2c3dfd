"""A new case from one that reached something rare."""

from collections.abc import Sequence
from contextlib import suppress
from random import Random

from msgspec import structs

from radixspec.differential.formats import operations as ops
from radixspec.differential.formats.case import Case, make_case
from radixspec.differential.formats.config import Config
from radixspec.differential.formats.launch import Launch

from .gate import in_scope
from .generator import draw_config
from .traffic import Traffic
from .workload import Workload

MOST_OPERATIONS = 90
_MOST_NEW_OPERATIONS = 25
# The others decide which keys and operations make sense, or depend on each other.
_FREE_FIELDS = (
    "policy", "full_pages", "swa_pages", "rows", "sorted_free_lists", "window_interval", "early_window_release",
    "prefill_frees_window", "checkpoint_level", "states_per_path", "decode_unlocks_state", "host_ratio", "kv_events",
    "prefetch_policy",
)  # fmt: skip


def vary(rng: Random, parent: Case, tiers: tuple[str, ...]) -> Case:
    """Some operations go, and new ones that know the parent's keys and requests come in at one place."""
    if parent.launch:
        return _with_other_traffic(rng, parent.launch, parent.ops)
    config = _with_other_options(rng, parent.config, tiers) if rng.random() < 0.5 else parent.config
    keep = rng.choice([1, 1, 0.9])
    old = [op for op in parent.ops if rng.random() < keep]
    cut = rng.randint(0, len(old))
    workload = Workload(rng, config, names=rng.randrange(1000, 1_000_000))
    for op in old[:cut]:
        if isinstance(op, ops.Admit):
            workload.texts += [prompt.key for prompt in op.prompts]
            workload.running |= {prompt.request: prompt.key for prompt in op.prompts if not prompt.ends_at_prefill}
        elif isinstance(op, ops.Finish | ops.Abort | ops.Retract):
            workload.running.pop(op.request, None)
    new = [workload.draw() for _ in range(rng.randint(1, _MOST_NEW_OPERATIONS))]
    return make_case(config, *[*old[:cut], *new, *old[cut:]][:MOST_OPERATIONS])


def _with_other_traffic(rng: Random, launch: Launch, parent: Sequence[ops.Op]) -> Case:
    keep = rng.choice([1, 1, 0.9])
    old = [op for op in parent if rng.random() < keep]
    cut = rng.randint(0, len(old))
    traffic = Traffic(rng, launch, names=rng.randrange(100, 900))
    traffic.sent = [op for op in old[:cut] if isinstance(op, ops.Generate)]
    for op in traffic.sent:
        traffic.conversation.add(op)
    new = [traffic.draw() for _ in range(rng.randint(1, _MOST_NEW_OPERATIONS // 4))]
    return make_case(launch, *[*old[:cut], *new, *traffic.script, *old[cut:]][: MOST_OPERATIONS // 2])


def _with_other_options(rng: Random, config: Config, tiers: tuple[str, ...]) -> Config:
    other = draw_config(rng, tiers)
    with suppress(ValueError):
        mixed = Config(**structs.asdict(config) | {name: getattr(other, name) for name in rng.sample(_FREE_FIELDS, 3)})
        if in_scope(make_case(mixed), tiers):
            return mixed
    return config
