"""The generator and the lockstep runner as a Hypothesis state machine. It runs SGLang in the test's own process.

from radixspec.machine import CacheMachine

TestCache = CacheMachine.TestCase
"""

from contextlib import ExitStack
from random import Random

import msgspec
from hypothesis import HealthCheck, note, reject, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule
from msgspec.structs import replace

from radixspec.differential.adapter.hashing import require_page_hashing
from radixspec.differential.compare.lockstep import Lockstep, Watch, lockstep
from radixspec.differential.errors import CannotCheck, NotOffered
from radixspec.differential.formats.case import make_case
from radixspec.differential.formats.config import DRIVERS, TIERS, Config
from radixspec.differential.formats.known import load_known
from radixspec.differential.formats.launch import Launch
from radixspec.differential.formats.operations import ENDING, Op
from radixspec.differential.generate.generator import draw_config
from radixspec.differential.generate.launches import draw_launch
from radixspec.differential.generate.traffic import Traffic
from radixspec.differential.generate.workload import Workload

from .reports.story import tell_operation, tell_setting


class CacheMachine(RuleBasedStateMachine):
    """Subclass it to choose other cores, tiers, drivers or known findings."""

    cores: tuple[str, ...] = ("python", "rust")
    tiers: tuple[str, ...] = TIERS
    drivers: tuple[str, ...] = DRIVERS
    known = load_known().findings

    def __init__(self) -> None:
        if not __debug__:
            raise CannotCheck("-O or PYTHONOPTIMIZE strips SGLang's assertions. Run Python without it.")
        super().__init__()
        self.resources = ExitStack()
        self.runner: Lockstep | None = None
        self.ops: list[Op] = []

    @initialize(rng=st.randoms(note_method_calls=False))
    def build(self, rng: Random) -> None:
        self.workload: Workload | Traffic
        self.setting: Config | Launch
        if rng.choice(self.drivers) == "served":
            launch = draw_launch(rng, self.tiers)
            self.setting = replace(launch, flags=replace(launch.flags, enable_streaming_session=True))
            self.workload = Traffic(rng, self.setting)
        else:
            self.setting = draw_config(rng, self.tiers)
            self.workload = Workload(rng, self.setting)
        if self.tiers != ("device",):
            require_page_hashing()
        note(tell_setting(make_case(self.setting)))
        try:
            self.runner = self.resources.enter_context(lockstep(self.setting, Watch(self.cores, known=self.known)))
        except NotOffered:
            reject()
        self._take()

    @rule(rng=st.randoms(note_method_calls=False))
    def operate(self, rng: Random) -> None:
        self.workload.rng = rng
        self._take(self.workload.draw())

    def teardown(self) -> None:
        with self.resources:
            if self.runner and not self.runner.outcome.new:
                self._take(*ENDING)

    def _take(self, *ops: Op) -> None:
        assert self.runner is not None
        for op in ops:
            if not self.runner.over:
                note(tell_operation(op, isinstance(self.setting, Launch)))
                self.ops.append(op)
                self.runner.step(op)
        if failure := self.runner.outcome.worst():
            violation = failure.violation
            case = msgspec.json.encode(make_case(self.setting, *self.ops)).decode()
            headline = f"{violation.kind} / {violation.check}: {violation.summary} ({failure.core})"
            raise AssertionError("\n".join([headline, *violation.details, f"For radixspec replay: {case}"]))


# The first example pays for SGLang's lazy imports, and a step's time says nothing about its correctness.
CacheMachine.TestCase.settings = settings(deadline=None, suppress_health_check=list(HealthCheck))
