"""A known finding covers its own fault and no other, and an SGLang that has mended it passes."""

from functools import cache
from pathlib import Path

import pytest
from lookalikes import LOOKALIKES
from mends import ALSO_MENDED, MENDS
from scratch import new_findings, report_of, scratch_sglang, switched_sglang

from radixspec.differential.formats.case import load_case, make_case, save_case
from radixspec.differential.formats.config import TIERS
from radixspec.differential.formats.known import load_known
from radixspec.differential.formats.operations import Iterate, Poll
from radixspec.differential.generate.gate import gate_cases
from radixspec.differential.runner.messages import Run, Setup
from radixspec.differential.runner.target import started

ENTRIES = {entry.id: entry for entry in load_known().findings}
PYTHON = ("--cores", "python", "--jobs", 1)


def own_case(name):
    return load_case(Path(ENTRIES[name].case))


@pytest.fixture(scope="module")
def run_with(tmp_path_factory):
    changes = LOOKALIKES | {f"mend {name}": edits for name, edits in MENDS.items()}
    copy, switch = switched_sglang(tmp_path_factory.mktemp("known"), changes)
    with started(Setup(str(copy), ("python", "rust"), "cpu", TIERS, 1, load_known())) as target:

        def run(change, case, **options):
            switch.write_text(change)
            return target.outcome(Run(case, **options))

        yield run


def cores_for(name):
    return () if ENTRIES[name].kind == "parity" else ("python",)


@cache
def first_to_show(name, run_with):
    """Of the gate's cases: the first in which the lookalike's symptom is reported as new."""
    entry, cores = ENTRIES[name], cores_for(name)

    def has_the_symptom(failure):
        seen = failure.violation
        return seen.check == entry.check and not {seen.field, *seen.aliases}.isdisjoint(entry.fields)

    own = own_case(name)
    longer = make_case(own.launch or own.config, *own.ops, Iterate() if own.launch else Poll())
    others = gate_cases(0, TIERS, ("directed" if entry.kind == "spec" else own.driver,))
    alike = [case for case in reversed(others) if case.deployments & own.deployments]  # only to save time
    cases = [own, longer, *alike[:2], *others]
    cases = [case for case in cases if all(getattr(case.config, key) == it for key, it in entry.config.items())]
    return next((it for it in cases if any(map(has_the_symptom, run_with(name, it, cores=cores).new))), None)


@pytest.mark.parametrize("name", ENTRIES)
def test_another_fault_with_the_same_symptom_is_new(name, run_with):
    case = first_to_show(name, run_with)
    assert case
    assert not run_with("", case, cores=cores_for(name)).new


@pytest.mark.parametrize("name", ["prefix-keys-skip-the-anchor", "state-of-a-later-position"])
def test_replay_fails_on_a_fault_beside_a_known_one(name, run_with, tmp_path):
    entry, tree = ENTRIES[name], scratch_sglang(tmp_path, *LOOKALIKES[name])
    save_case(first_to_show(name, run_with), tmp_path / "case.json")
    options = ("case.json", "--sglang", tree, "--cores", "python")
    (finding,) = new_findings(report_of("replay", *options, cwd=tmp_path, status=1))
    assert (finding["check"], finding["field"] in entry.fields) == (entry.check, True)


@pytest.mark.parametrize("name", [name for name, entry in ENTRIES.items() if entry.served])
def test_the_real_scheduler_shows_what_is_said_to_be_reachable(name, run_with):
    case = load_case(Path(ENTRIES[name].served))
    outcome = run_with("", case)
    assert (case.driver, outcome.new, bool(outcome.find(name))) == ("served", [], True)


@pytest.mark.parametrize("name", MENDS)
def test_a_fault_is_known_until_it_is_mended_and_then_nothing_is_found(name, run_with):
    for symptom in [name, *ALSO_MENDED.get(name, ())]:
        faulty, mended = (run_with(it, own_case(symptom), cores=("python",)) for it in ("", f"mend {name}"))
        assert (faulty.new, faulty.main().known) == ([], symptom)
        assert mended.failures == []


@pytest.mark.slow
def test_check_passes_with_every_deviation_mended(with_proofs, tmp_path):
    tree = scratch_sglang(tmp_path, *(edit for edits in MENDS.values() for edit in edits))
    report = report_of("check", "--sglang", tree, "--shard", "1/16", *PYTHON, cwd=tmp_path, status=0)
    mended = {*MENDS, *(name for names in ALSO_MENDED.values() for name in names)}
    assert mended == set(report["stale_known_findings"])
