"""explore: every sequence of a few operations, up to a depth, on tiny configurations."""

from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from radixspec.campaigns.campaign import Campaign
from radixspec.campaigns.targets import campaign_on, head_of, start
from radixspec.differential.compare.outcome import Outcome
from radixspec.differential.formats import operations as ops
from radixspec.differential.formats.case import Case, make_case
from radixspec.differential.formats.config import Config
from radixspec.differential.generate.gate import in_scope
from radixspec.differential.runner.messages import Run
from radixspec.reports.report import Report
from radixspec.reports.story import tell_config

_TINY: dict[str, Any] = {"full_pages": 7, "swa_pages": 7, "rows": 2, "states": 6, "checkpoint_level": 3}
_SHAPES: tuple[dict[str, Any], ...] = (
    {},
    {"window": 2},
    {"mamba": "no_buffer"},
    {"window": 2, "mamba": "no_buffer"},
    {"window": 2, "write_policy": "write_through", "host_ratio": 1.0},
    {"mamba": "no_buffer", "write_policy": "write_back", "host_ratio": 1.0},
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


def _search(campaign: Campaign, config: Config, depth: int, fail_fast: bool) -> int:
    """Breadth first. Returns the number of distinct states."""
    seen: set[str] = set()
    frontier = [make_case(config)]

    def learn(case: Case, outcome: Outcome) -> None:
        # The order in which the ending drains the tree stands for the recency that no snapshot shows.
        if not outcome.new and (state := repr(outcome.ending)) not in seen:
            seen.add(state)
            frontier.append(case)

    for _ in range(depth):
        cases = [make_case(config, *case.ops, op) for case in frontier for op in _next_operations(case)]
        frontier.clear()
        tasks = (Run(case, record=True) for case in cases)
        campaign.run_tasks(tasks, stop=lambda: bool(fail_fast and campaign.report.new), learn=learn)
    return len(seen)


def explore(options: Namespace, report: Report) -> None:
    configs = [Config(**_TINY | shape) for shape in _SHAPES]
    states = {}
    with start(options, head_of(options)) as target, campaign_on(target, report, options.out) as campaign:
        for config in configs:
            if in_scope(make_case(config), options.tiers) and not (options.fail_fast and report.new):
                name = ", ".join(tell_config(config).split(", full pages")[:1])
                states[name] = _search(campaign, config, options.depth, options.fail_fast)
    report.extra |= {"depth": options.depth, "states": states}
    report.sections.append(
        "\n".join(f"{count:6,} states to depth {options.depth}: {name}" for name, count in states.items())
    )
