"""The solver never passes in doubt, and each proof of the spec can fail."""

import pytest

from radixspec.campaigns.proofs import TOPICS
from radixspec.differential.formats.config import TIERS
from radixspec.invariants.proofs import gates, insert_split, launches, solver, stages, validators
from radixspec.invariants.proofs.evidence import Evidence, Row, Scope, enumerated, with_losses
from radixspec.invariants.proofs.solver import HOLDS, prove
from radixspec.models.launch import layouts, write_policy
from radixspec.models.tree.insert import Overlap

NUMBERS = {"a": range(4), "b": range(4), "c": range(4)}
RESOLVE = write_policy.resolve


def test_unliftable_claim_is_enumerated():
    evidence = prove(NUMBERS, lambda x: x.a >= 0, lambda x: {HOLDS: sum(range(x.a)) < 3}, "")
    assert evidence.method.startswith("enumerated")
    assert min(found.inputs["a"] for found in evidence.counterexamples) == 3


def test_impossible_assumptions_are_no_pass():
    assert "cannot be met" in prove(NUMBERS, lambda x: x.a < x.b < x.a, lambda _: {HOLDS: False}, "").undecided
    assert enumerated([], lambda _: []).undecided


def test_unknown_is_no_pass(monkeypatch):
    monkeypatch.setattr(solver, "WORK_LIMIT", 20_000)

    def no_cubes(x):
        return {HOLDS: x.a * x.a * x.a + x.b * x.b * x.b != x.c * x.c * x.c}

    assert "unknown" in prove(NUMBERS, lambda x: x.a > 0 and x.b > 0, no_cubes, "").undecided


def reads_the_given_policy(launch):
    allowed = launch.optimistic_prefill and write_policy.allows_optimistic_prefill(launch)
    return RESOLVE(launch)._replace(optimistic_prefill=allowed)


def swaps_backends(launch):
    return launch.host_layout, "kernel" if launch.io_backend == "direct" else "direct"


# Each obligation, and the name to replace with a faulty rule.
# fmt: off
FAULTS = [
    (gates.every_buildable_layout_has_exactly_one_gate_rule, layouts, "GATE_RULES", layouts.GATE_RULES[:-1]),
    (gates.every_buildable_layout_has_exactly_one_gate_rule, layouts, "GATE_RULES", layouts.GATE_RULES * 2),
    (gates.prefix_backed_up_as_the_layout_allows_is_matchable, layouts, "is_gated", lambda layout: not layout.ring),
    (validators.gated_match_ends_only_after_a_whole_window, validators, "window_step",
     lambda run, has_swa, length, window, gated: (run + length, has_swa and run + length >= window)),
    (insert_split.four_parts_partition_the_span, insert_split, "divide_overlap",
     lambda start, end, floor, shared, tombstone: Overlap(shared, floor, end)),
    (insert_split.no_swa_slot_is_freed_twice_or_leaked, insert_split, "divide_overlap",
     lambda start, end, floor, shared, tombstone: Overlap(*[min(max(shared, start), end)] * 2, end)),
    (launches.resolution_is_total, write_policy, "resolve_mode", lambda launch: launch.mode),
    (launches.resolution_is_idempotent, write_policy, "resolve_transfers", swaps_backends),
    (launches.buffer_only_never_runs_write_back, write_policy, "resolve_policy", lambda policy, mode: policy),
    (launches.no_other_policy_is_rewritten, write_policy, "resolve_policy", lambda policy, mode: "write_through"),
    (launches.later_rules_read_the_resolved_policy, launches, "resolve", reads_the_given_policy),
    (stages.transfer_ids_and_stage_layers_correspond_one_to_one, stages, "transfer_id", lambda layer, start: layer),
    (stages.each_layer_has_a_place_of_its_own_in_its_pool, stages, "take_place",
     lambda taken, holds: (taken if holds else -1, taken + 1)),
]
# fmt: on


@pytest.mark.parametrize(("obligation", "owner", "name", "faulty"), FAULTS)
def test_faulty_rule_is_refuted(obligation, owner, name, faulty, monkeypatch):
    sound = obligation()
    assert not sound.counterexamples
    assert (sound.undecided, sound.strength) == ("", "proved")
    monkeypatch.setattr(owner, name, faulty)
    refuted = obligation()
    assert (refuted.method, [found.field for found in refuted.counterexamples]) == (sound.method, ["claim"])


def test_every_proof_of_the_spec_has_a_fault_here():
    studies = [study for topic in TOPICS for study in topic.studies(Scope(("python",), TIERS, False))]
    assert {each for study in studies if not study.probe for each in study.obligations} == {row[0] for row in FAULTS}


def test_choice_that_the_spec_lacks_is_named():
    offered = launches.CHOICES | {"policy": [*write_policy.POLICIES, "write_around"]}
    (found,) = launches.spec_has_every_choice_that_sglang_offers([Row({}, offered)]).counterexamples
    assert found.inputs == {"policy": "write_around"}


def test_runs_that_are_mostly_lost_are_no_pass():
    def undecided(*seen):
        return with_losses({"claim": Evidence("enumerated", "")}, [Row({}, each) for each in seen])["claim"].undecided

    assert not undecided({}, {}, {"lacks": "a ring"})
    assert undecided({}, {"lacks": "a ring"}, {"broke": ["crash"]})
    assert undecided({}, {}, {"lost": True})
