"""explore: every sequence of a few operations, up to a depth, on tiny configurations."""

from collections.abc import Iterator
from dataclasses import replace as replace_in

from msgspec.structs import replace

from radixspec.campaigns.campaign import Campaign, campaign_on
from radixspec.campaigns.targets import acceptance_of, head_of, start
from radixspec.differential.formats import operations as ops
from radixspec.differential.formats.case import Case, make_case
from radixspec.differential.formats.config import Config
from radixspec.differential.generate.gate import in_scope
from radixspec.differential.runner.messages import Run
from radixspec.options import ExploreOptions
from radixspec.reports.report import Report
from radixspec.reports.story import tell_config

_TINY = Config(full_pages=7, swa_pages=7, rows=2, states=6, checkpoint_level=3)
_CONFIGS = (
    _TINY,
    replace(_TINY, window=2),
    replace(_TINY, mamba="no_buffer"),
    replace(_TINY, window=2, mamba="no_buffer"),
    replace(_TINY, window=2, write_policy="write_through", host_ratio=1.0),
    replace(_TINY, mamba="no_buffer", write_policy="write_back", host_ratio=1.0),
)
# A key, its extension, and a branch off that.
_KEYS = (ops.Key((1, 1)), ops.Key((1, 1, 1, 1)), ops.Key((1, 1, 1, 2)))


def _next_operations(case: Case) -> Iterator[ops.Op]:
    """One request at a time runs on past its prefill. An operation on an earlier one does nothing."""
    config, fresh = case.config, f"r{len(case.ops) + 1}"
    prompts = [prompt for op in case.ops if isinstance(op, ops.Admit) for prompt in op.prompts]
    running = [prompt.request for prompt in prompts if not prompt.ends_at_prefill][-1:]
    yield from (ops.Admit((ops.Prompt(fresh, key, ends_at_prefill=True),)) for key in _KEYS)
    yield ops.Admit((ops.Prompt(fresh, _KEYS[0]),))
    for name in running:
        yield from (ops.Decode((name,), (1, 1)), ops.Finish(name), ops.Retract(name))
    yield from (ops.Lock("h", _KEYS[1]), ops.Unlock("h"))
    yield from (ops.Evict(**{component: 1}) for component in config.settings().components)
    if config.write_policy:
        yield from (ops.Settle(), ops.EvictHost())


def _search(campaign: Campaign, config: Config, depth: int) -> int:
    """Breadth first. Returns the number of distinct states."""
    seen: set[str] = set()
    frontier = [make_case(config)]
    for _ in range(depth):
        tasks = [
            Run(make_case(config, *case.ops, op), record=True) for case in frontier for op in _next_operations(case)
        ]
        frontier = []
        for case, outcome in campaign.judged(tasks, total=len(tasks)):
            # The order in which the ending drains the tree stands for the recency that no snapshot shows.
            if not outcome.new and (state := repr(outcome.ending)) not in seen:
                seen.add(state)
                frontier.append(case)
    return len(seen)


def explore(options: ExploreOptions, report: Report) -> None:
    head, states = head_of(options), {}
    with (
        start(replace_in(options, drivers=("directed",)), head) as target,
        campaign_on(target, report, options, acceptance_of(options, head)) as campaign,
    ):
        for config in _CONFIGS:
            if in_scope(make_case(config), options.tiers) and not campaign.is_over:
                states[tell_config(config).partition(", full pages")[0]] = _search(campaign, config, options.depth)
    report.extra = {"depth": options.depth, "states": states}
    report.sections.append(
        "\n".join(f"{count:6,} states to depth {options.depth}: {name}" for name, count in states.items())
    )
