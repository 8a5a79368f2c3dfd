"""export: a case as a unit test that needs only SGLang.

The test's assertion is found by trying: the first claim that fails on the target, and holds where the fault is absent.
"""

from __future__ import annotations

import hashlib
import itertools
import re
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from radixspec.campaigns.cases import one_case
from radixspec.campaigns.targets import base_of, describe_run, head_of, start
from radixspec.differential.compare.outcome import FATAL_CHECKS, SANITY_CHECK, Failure
from radixspec.differential.errors import CannotCheck
from radixspec.differential.formats import operations as ops
from radixspec.differential.formats.case import Case, spacing_for
from radixspec.differential.formats.files import write_whole
from radixspec.differential.runner.messages import Run, Shrink
from radixspec.differential.runner.sources import RELEASES, installed, locate
from radixspec.differential.runner.target import Target
from radixspec.options import CaseOptions
from radixspec.reports.report import Report
from radixspec.reports.reproducer import Script, component_type, key_arguments, render
from radixspec.reports.story import tell_config

MOST_KEYS = 6
MOST_VICTIMS = 3


@dataclass
class Search:
    case: Case
    failure: Failure
    target: Target
    sound: Target | None  # an SGLang on which the case does not show the fault

    @property
    def cores(self) -> list[str]:
        """Two ranks under sessions are run one after the other, and compared as two cores are."""
        return ["rank 0", "rank 1"] if self.case.config.ranks > 1 else self.failure.core.split(" and ")

    def source(self, body: list[str], cores: list[str]) -> str:
        violation, config = self.failure.violation, self.case.config
        about = f"It fails while SGLang has this fault: {' '.join([violation.summary + '.', *violation.details])}"
        name = re.sub(r"\W+", "_", violation.check)
        return render(config, cores, body, name, f"{tell_config(config)}. {about}", violation.check == "no-hang")

    def _run(self, target: Target, body: list[str], core: str) -> dict[str, Any]:
        """As Python text, the `value` that the body returns or what it `raised`. A hang or a crash gives neither."""
        inputs = [{"source": self.source(body, [core])}]
        return dict(target.invoke("probes.apart:run", probe="exported:run", inputs=inputs)[0])

    def test(self) -> str | None:
        core = self.cores[0]
        for setting in self._settings():
            if "value" not in (alone := self._run(self.target, setting, core)):
                if self._is_the_fault(alone, setting):
                    return self.source(setting, [core])
                continue
            for body in (setting + claim for claim in self._claims()):
                if self._is_the_fault(self._run(self.target, body, core), body):
                    return self.source(body, [core])
            if body := self._differing(setting):
                return self.source(body, self.cores)
        return None

    def _is_the_fault(self, seen: dict[str, Any], body: list[str]) -> bool:
        if "value" in seen:
            return False
        if self.sound:
            return "value" in self._run(self.sound, body, self.cores[0])
        violation = self.failure.violation
        if "raised" not in seen:
            return violation.check in FATAL_CHECKS
        asserted = body[-1].startswith("self.assert") and seen["raised"] == "AssertionError"
        return asserted or violation.field.startswith(seen["raised"]) or body[-1].endswith("sanity_check()")

    def _differing(self, setting: list[str]) -> list[str]:
        """The first thing in which the target differs from the sound SGLang, or one core from the other."""
        for question in self._questions() if self.sound or len(self.cores) > 1 else ():
            body = [*setting, f"return {question}"]
            found = self._run(self.target, body, self.cores[0])
            reference = (self.target, self.cores[1]) if len(self.cores) > 1 else (self.sound, self.cores[0])
            expected = self._run(reference[0], body, reference[1]) if reference[0] else {}
            if "value" in expected and expected != found:
                return body if len(self.cores) > 1 else [*setting, f"self.assertEqual({question}, {expected['value']})"]
        return []

    def _keys(self) -> list[ops.Key]:
        """The keys of the case, and each request's with its output. The latest come first."""
        texts: dict[object, ops.Key] = {}
        for number, op in enumerate(self.case.ops):
            if isinstance(op, ops.Match | ops.Lock):
                texts[number] = op.key
            for prompt in (
                op.prompts if isinstance(op, ops.Admit) else [op.prompt] if isinstance(op, ops.Arrive) else ()
            ):
                texts.setdefault(
                    prompt.request, ops.Key((*prompt.key.tokens, prompt.first_output), *prompt.key.namespace)
                )
            for name in set(op.requests) & texts.keys() if isinstance(op, ops.Decode) else ():
                texts[name] = ops.Key(texts[name].tokens + op.tokens, *texts[name].namespace)  # type: ignore[union-attr]
        return list(dict.fromkeys(reversed(texts.values())))[:MOST_KEYS]

    def _settings(self) -> Iterator[list[str]]:
        """The case, and then the case with what may bring a hidden fault to light."""
        taken = (self.case.ops + ops.ENDING)[: self.failure.step + 1]
        readers: list[ops.Op] = [
            ops.Admit(
                (ops.Prompt(f"reader {number}", ops.Key((*key.tokens, 9), *key.namespace), ends_at_prefill=True),)
            )
            for number, key in enumerate(self._keys())
        ]
        config = self.case.config
        components = sorted(config.settings().components, key=lambda name: name != config.drain_first)
        evictions = [[ops.Evict(**{name: 1})] * count for name in components for count in range(1, MOST_VICTIMS + 1)]
        drains: list[list[ops.Op]] = [*evictions, [ops.Drain()]]  # type: ignore[list-item]
        sequels: list[list[ops.Op]] = [[], [ops.Settle()], *([ops.Settle(), reader] for reader in readers)]
        sequels += [[ops.Release(), *drain] for drain in drains]
        if isinstance(taken[-1], ops.Drain):
            taken, sequels = taken[:-1], drains
        for sequel in sequels:
            script = Script(self.case.config)
            yield [line for op in (*taken, *sequel) for line in script.statements(op)]

    def _claims(self) -> Iterator[list[str]]:
        """Those that need no second SGLang to say what is right."""
        violation = self.failure.violation
        if violation.check == SANITY_CHECK:
            yield ["server.cache.sanity_check()"]
        if violation.check == "content" and not (self.case.config.ring or self.case.config.unified):
            yield ["self.assertEqual(server.misread, [])"]
        if violation.field.startswith("too little") and isinstance(self.case.ops[-1], ops.Evict):
            yield ["self.assertFalse(server.stopped_short)"]
        if violation.field.startswith("prefix keys"):
            yield ["self.assertEqual(len(server.prefix_keys), server.pages_matched)"]
        if violation.check == "event-mirror":
            cached = "server.cache.full_evictable_size() + server.cache.full_protected_size()"
            yield [
                f"cached = {cached}",
                f'self.assertEqual(server.announced()["GPU"] * {self.case.config.page}, cached)',
            ]

    def _questions(self) -> Iterator[str]:
        config, keys = self.case.config, self._keys()
        yield "server.hits"
        fields = ["device_prefix_len", "host_hit_length"] + ["mamba_branching_seqlen"] * bool(config.mamba)
        fields += ["swa_branching_seqlen"] * bool(config.window)
        for key, field in itertools.product(keys, fields):
            yield f"server.match({key_arguments(key)}).{field}"
        if config.unified:
            yield "server.allocator.available_size()"
            return
        yield "server.free_slots()"
        for key, component in itertools.product(keys, config.settings().components):
            yield f"server.held({key_arguments(key, component_type(component))})"
        for name in ("full", "mamba")[: 1 + bool(config.mamba)]:
            yield f"server.cache.{name}_protected_size()"
        yield "[(r.kv.cache_protected_len, r.kv.get_evicted_seqlen('swa')) for r in server.running]"
        yield from ['server.cache.window_protected_size("swa")'] * bool(config.window)
        yield from ["server.announced()"] * config.kv_events + ["len(list(server.folder.iterdir()))"] * config.storage
        yield from (f"len(server.match({key_arguments(key)}).window_host_hit_lengths)" for key in [*keys, ops.Key(())])


def _smallest(target: Target, case: Case) -> tuple[Case, Failure]:
    outcome = target.outcome(Run(case, spacing=spacing_for(case)))
    if (failure := outcome.main()) is None:
        raise CannotCheck(
            "the case passes on this SGLang, so no test of it would fail. Give --sglang one with the fault."
        )
    cores, fatal = tuple(failure.core.split(" and ")), failure.violation.check in FATAL_CHECKS
    case = target.shrink(Shrink(case, failure.signature, cores, fatal))
    return case, target.outcome(Run(case)).find(failure.signature) or failure


def export(options: CaseOptions, report: Report) -> None:
    (case, options), head = one_case(options, options.case), head_of(options)
    # The installed SGLang may be the one under test, or may be missing.
    if options.base:
        base = base_of(options, head)
    else:
        base = installed() if head.folder and find_spec("sglang") else locate(RELEASES[-1], None)
    with ExitStack() as running:
        target = running.enter_context(start(options, head))
        other = running.enter_context(start(options, base, is_base=True))
        describe_run(report, target, other)
        if target.about.predates_spec or other.about.predates_spec:
            raise CannotCheck(
                f"tests are written for the interface of SGLang {RELEASES[-1]}. Use that, or a later one."
            )
        case, failure = _smallest(target, case)
        config = case.config
        if (config.ranks > 1 and not config.sessions) or config.media or config.linker:
            raise CannotCheck(
                "this fault needs two ranks, media or the linker, which an exported test lacks. Share the case file."
            )
        shown = {each.violation.signature for each in other.outcome(Run(case)).failures}
        search = Search(case, failure, target, None if failure.violation.signature in shown else other)
        if (source := search.test()) is None:
            advice = "Share the case file" if search.sound else "Give --base an SGLang without the fault"
            raise CannotCheck(f"no assertion was found that tells this fault from its absence. {advice}.")
    name = re.sub(r"\W+", "_", failure.violation.check)
    path = options.out / f"test_{name}_{hashlib.sha256(source.encode()).hexdigest()[:8]}.py"
    write_whole(path, source)
    passes = (
        f"passes on {other.about.tree.folder}"
        if search.sound
        else "has not passed yet, since the base has the fault too"
    )
    report.extra |= {"test": str(path), "passes_on_base": bool(search.sound)}
    report.sections.append(f"wrote {path}\nIt fails on {target.about.tree.folder}, and {passes}.")
