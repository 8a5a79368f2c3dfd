"""How the write policy and its neighbours resolve at launch."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence

from radixspec.models.launch import write_policy as spec
from radixspec.models.launch.write_policy import Launch, refusal, resolve

from .evidence import Counterexample, Evidence, Inputs, Row, Scope, Study, differences, enumerated
from .lifting import formula
from .samples import combinations
from .solver import HOLDS, Given, prove
from .symbols import BOOLEAN, Outputs, Value, Variables, among, every, implies

CHOICES = {
    "policy": spec.POLICIES,
    "mode": spec.MODES,
    "host_layout": spec.HOST_LAYOUTS,
    "io_backend": spec.IO_BACKENDS,
    "storage": spec.STORAGE_BACKENDS,
    "role": spec.ROLES,
}
LAUNCH: Variables = dict.fromkeys(Launch._fields, BOOLEAN) | CHOICES
EVERY_LAUNCH = "every combination of the flags that the model has"
FLAGS = {
    "hicache": "--enable-hierarchical-cache",
    "policy": "--hicache-write-policy",
    "mode": "--hicache-host-memory-mode",
    "host_layout": "--hicache-mem-layout",
    "io_backend": "--hicache-io-backend",
    "storage": "--hicache-storage-backend",
    "role": "--disaggregation-mode",
    "decode_radix": "--disaggregation-decode-enable-radix-cache",
    "host_receive": "--disaggregation-decode-host-receive-threshold 0.5",
    "optimistic_prefill": "--optimistic-prefill-attempts 2",
    "integrated_gpu": "(on a GPU that shares the host's memory)",
}
_RESOLVED = ("policy", "mode", "host_layout", "io_backend", "optimistic_prefill")
_SERVERS = (
    Launch(),
    Launch(role="prefill", optimistic_prefill=True),
    Launch(role="decode", decode_radix=True),
    Launch(role="decode"),
    Launch(role="decode", hicache=False),
    Launch(role="decode", hicache=False, host_receive=True),
    Launch(hicache=False),
    Launch(role="prefill"),
)
_RARE_SERVERS = (
    Launch(role="decode", decode_radix=True, host_receive=True),
    Launch(role="decode", decode_radix=True, hicache=False),
    Launch(role="prefill", optimistic_prefill=True, hicache=False),
    Launch(optimistic_prefill=True, decode_radix=True),
    Launch(host_receive=True),
)


def _launch(given: Given, prefix: str = "") -> Launch:
    return Launch(*(getattr(given, prefix + name) for name in Launch._fields))


def _same(launch: Launch, other: Launch) -> Value:
    return every(*(mine == theirs for mine, theirs in zip(launch, other, strict=True)))


def _resolved(launch: Launch) -> Launch:
    return Launch(*formula(lambda: resolve(launch)))


def _always(_: Given) -> bool:
    return True


def resolution_is_total() -> Evidence:
    def claim(given: Given) -> Outputs:
        resolved = _resolved(_launch(given))
        legal = every(*(among(getattr(resolved, name), values) for name, values in CHOICES.items()))
        return {HOLDS: legal & (resolved.mode != "unset"), "mode": resolved.mode}

    return prove(LAUNCH, _always, claim, EVERY_LAUNCH)


def resolution_is_idempotent() -> Evidence:
    def assume(given: Given) -> Value:
        return _same(_resolved(_launch(given)), _launch(given, "once_"))

    def claim(given: Given) -> Outputs:
        once = _launch(given, "once_")
        return {HOLDS: formula(lambda: bool(refusal(once))) | _same(once, _resolved(once))}

    return prove({**LAUNCH, **{f"once_{name}": LAUNCH[name] for name in LAUNCH}}, assume, claim, EVERY_LAUNCH)


def _stages_without_write_back(resolved: Launch) -> Value:
    return implies(resolved.hicache & (resolved.mode == "buffer_only"), resolved.policy != "write_back")


def _keeps_its_policy(given: Launch, resolved: Launch) -> Value:
    staged_write_back = every(resolved.mode == "buffer_only", given.policy == "write_back")
    return (resolved.policy == given.policy) | (staged_write_back & (resolved.policy == "write_through"))


def buffer_only_never_runs_write_back() -> Evidence:
    return prove(
        LAUNCH, _always, lambda given: {HOLDS: _stages_without_write_back(_resolved(_launch(given)))}, EVERY_LAUNCH
    )


def no_other_policy_is_rewritten() -> Evidence:
    return prove(
        LAUNCH,
        _always,
        lambda given: {HOLDS: _keeps_its_policy(_launch(given), _resolved(_launch(given)))},
        EVERY_LAUNCH,
    )


def later_rules_read_the_resolved_policy() -> Evidence:
    """Asking for the resolved policy outright changes nothing."""

    def claim(given: Given) -> Outputs:
        resolved = _resolved(_launch(given))
        outright = _resolved(_launch(given)._replace(policy=resolved.policy))
        return {HOLDS: _same(resolved, outright)}

    return prove(LAUNCH, _always, claim, EVERY_LAUNCH)


def _judge_policies(rows: Sequence[Row], holds: Callable[[Launch, Launch], bool]) -> Evidence:
    def judge(row: Row) -> Iterator[Counterexample]:
        given = Launch(**row.inputs)
        resolved = given._replace(**{name: row.seen[name] for name in _RESOLVED})
        if not holds(given, resolved):
            yield Counterexample(row.inputs, "policy", (f"it runs {resolved.policy} in {resolved.mode} mode",))

    return enumerated((row for row in rows if row.seen["starts"]), judge)


def sglang_never_runs_write_back_under_buffer_only(rows: Sequence[Row]) -> Evidence:
    return _judge_policies(rows, lambda _, resolved: _stages_without_write_back(resolved))


def sglang_rewrites_no_other_policy(rows: Sequence[Row]) -> Evidence:
    return _judge_policies(rows, _keeps_its_policy)


def buffer_only_takes_every_policy(rows: Sequence[Row]) -> Evidence:
    """Where a launch starts with write_through, no other policy stops it."""
    starts = {Launch(**row.inputs) for row in rows if row.seen["starts"]}

    def judge(row: Row) -> Iterator[Counterexample]:
        if not row.seen["starts"]:
            yield Counterexample(row.inputs, "refused", (f"refused: {row.seen['refusal']}",))

    staged = (row for row in rows if row.inputs["mode"] == "buffer_only")
    return enumerated((row for row in staged if Launch(**row.inputs)._replace(policy="write_through") in starts), judge)


def sglang_resolves_launches_as_the_spec_does(rows: Sequence[Row]) -> Evidence:
    def judge(row: Row) -> list[Counterexample]:
        resolved = resolve(Launch(**row.inputs))
        reason = refusal(resolved)
        if not row.seen["starts"]:
            refused = Counterexample(row.inputs, "refused", (f"refused: {row.seen['refusal']}",), "spec")
            return [] if reason else [refused]
        found = differences(row, {name: getattr(resolved, name) for name in _RESOLVED})
        if reason:
            found.append(
                Counterexample(row.inputs, f"starts although {reason}", (f"it starts, although {reason}",), "spec")
            )
        return found

    return enumerated(rows, judge)


def conflict_names_only_flags_that_were_given(rows: Sequence[Row]) -> Evidence:
    def judge(row: Row) -> Iterator[Counterexample]:
        message = row.seen["refusal"]
        if "mutually exclusive" in message:
            flags = sorted(set(re.findall(r"\b(?:enable|disable)(?:-[a-z]+)+", message)))
            for flag in flags:
                if flag not in describe(row.inputs):
                    yield Counterexample(row.inputs | {"blames": " and ".join(flags)}, flag, (f"refused: {message}",))

    return enumerated((row for row in rows if not row.seen["starts"]), judge)


def spec_has_every_choice_that_sglang_offers(rows: Sequence[Row]) -> Evidence:
    def judge(row: Row) -> Iterator[Counterexample]:
        for name, values in CHOICES.items():
            for value in sorted(set(row.seen[name]) - set(values)):
                yield Counterexample({name: value}, name, ("Add it to models/launch/write_policy.py.",), "spec")

    return enumerated(rows, judge)


def attaching_storage_never_starts_write_back_under_buffer_only(rows: Sequence[Row]) -> Evidence:
    def judge(row: Row) -> Iterator[Counterexample]:
        asked, running = row.inputs["policy"], row.seen["policy"]
        if running != spec.resolve_policy(asked, row.inputs["mode"]):
            yield Counterexample(row.inputs, "policy", (f"after the attach the cache runs {running}",))

    return enumerated(rows, judge)


def _launches(scope: Scope) -> Iterator[Launch]:
    modes = [{"mode": mode} for mode in spec.MODES] + [{"integrated_gpu": True}]
    policies = [mode | {"policy": policy} for mode in modes for policy in spec.POLICIES]
    layout_classes = spec.HOST_LAYOUTS[: 1 - len(spec.SPECIAL_HOST_LAYOUTS)]
    transfers = combinations(
        storage=("file", "mooncake", "none"), host_layout=layout_classes, io_backend=spec.IO_BACKENDS
    )
    if scope.thorough:
        members = combinations(
            storage=spec.STORAGE_BACKENDS, host_layout=spec.HOST_LAYOUTS, io_backend=spec.IO_BACKENDS
        )
        yield from _crossed(_SERVERS, policies, transfers)
        yield from _crossed(_RARE_SERVERS, policies, combinations(storage=("file", "mooncake", "none")))
        yield from _crossed(_RARE_SERVERS, [{}], transfers)
        yield from _crossed(_SERVERS[:1], [{}], members)
        yield from _crossed(_SERVERS[:1], policies, combinations(storage=spec.STORAGE_BACKENDS))
        return
    yield from _crossed(_SERVERS[:2], policies, combinations(storage=("file", "none")))
    yield from _crossed(_SERVERS[2:], [{"policy": "write_back"}], combinations(storage=("file",), mode=spec.MODES[1:]))
    # Each layout and backend once, while the policies go round.
    for transfer, policy in zip(transfers[: 2 * len(transfers) // 3], itertools.cycle(policies[::-1][:-1])):
        yield Launch(**transfer, **policy)


def _crossed(servers: Sequence[Launch], policies: Sequence[Inputs], transfers: Sequence[Inputs]) -> Iterator[Launch]:
    for server, policy, transfer in itertools.product(servers, policies, transfers):
        yield server._replace(**policy, **transfer)


def describe(inputs: Inputs) -> str:
    """As a command line. Defaults are left out, except for the policy."""
    default = Launch(hicache=False, policy="")._asdict()
    given = [name for name in FLAGS if inputs.get(name, default[name]) != default[name]]
    return " ".join(FLAGS[name] if inputs[name] is True else f"{FLAGS[name]} {inputs[name]}" for name in given)


def studies(scope: Scope) -> Iterator[Study]:
    of_spec = [
        resolution_is_total,
        resolution_is_idempotent,
        buffer_only_never_runs_write_back,
        no_other_policy_is_rewritten,
        later_rules_read_the_resolved_policy,
    ]
    yield Study("launch", of_spec, describe)
    of_pipeline = [
        sglang_never_runs_write_back_under_buffer_only,
        sglang_rewrites_no_other_policy,
        buffer_only_takes_every_policy,
        sglang_resolves_launches_as_the_spec_does,
        conflict_names_only_flags_that_were_given,
    ]
    launches = [launch._asdict() for launch in dict.fromkeys(_launches(scope))]
    rest = "every class of layout and backend" if scope.thorough else "a share of the layouts and backends"
    bounds = f"every policy with every mode, and {rest}, for one small model"
    yield Study("launch", of_pipeline, describe, "launches:resolve", launches, bounds, True)
    if scope.thorough:
        yield Study(
            "launch",
            [spec_has_every_choice_that_sglang_offers],
            describe,
            "launches:choices",
            [{}],
            "the flags' choices",
        )
    if "storage" in scope.tiers:
        attached = [attaching_storage_never_starts_write_back_under_buffer_only]
        attaches = [
            inputs | {"core": scope.cores[0]} for inputs in combinations(mode=spec.MODES[1:], policy=spec.POLICIES)
        ]
        yield Study("attach", attached, describe, "launches:attach", attaches, "every policy with every mode")
