"""After the gate's fixed cases: a fixed effort on varying those that come nearest to the changed statements."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from random import Random

from radixspec.differential.formats.case import DEPLOYED, Case, weight_of
from radixspec.differential.generate.gate import SEEDS_PER_RUN, driver_of, generated
from radixspec.differential.generate.gpu import for_a_gpu
from radixspec.differential.generate.variation import vary
from radixspec.differential.runner.tracing import point

from .campaign import Campaign

EFFORT = 300  # in directed cases. It is a count and not a time, so that the verdict repeats.
ROUNDS = 3
COSTS = {"directed": 1, "served": 3, DEPLOYED: 10}  # for each process
DEPLOYED_EFFORT = 600  # more, for the deployments that a change speaks of
GPU_COST = 4
_FIRST_NUMBER = SEEDS_PER_RUN // 2  # beyond the gate's own


def _cost_of(case: Case) -> int:
    return COSTS[case.lane] * case.processes


class Aim:
    def __init__(self, campaign: Campaign) -> None:
        self.campaign, self.options = campaign, campaign.options
        # By changed statement: itself, and then those before it in its function, the nearest first.
        self.approaches = [
            [point(file, line) for line in lines] for file, own in campaign.change.approaches.items() for lines in own
        ]
        self.watched = {each for approach in self.approaches for each in approach}
        self.reaching: dict[int, list[Case]] = defaultdict(list)
        campaign.on_points = self._note

    def _note(self, case: Case, points: set[int]) -> None:
        for each in points & self.watched if weight_of(case) == 1 else ():
            self.reaching[each].append(case)

    def run(self) -> None:
        rng, on_cpu = Random(f"aim {self.options.seed} {self.options.shard}"), self.options.device == "cpu"
        for _ in range(ROUNDS if self.approaches else 0):
            cases, left = [], EFFORT // ROUNDS // self.options.shard.of // (1 if on_cpu else GPU_COST)
            parents = [next(filter(None, map(self.reaching.get, it)), []) for it in self.approaches]
            # A statement that few cases reach, or none, gets the most. One in a function that none enters gets little.
            weights = [
                (1 / len(own) if approach[0] in self.reaching else 1) if own else 0.01
                for approach, own in zip(self.approaches, parents, strict=True)
            ]
            while left > 0:
                (own,) = rng.choices(parents, weights)
                cases.append(vary(rng, rng.choice(own), self.options.tiers) if own else self._fresh(rng))
                left -= _cost_of(cases[-1])
            self.campaign.run(self.campaign.sparing_rust(cases), "aimed")
        if on_cpu and "served" in self.options.drivers and "spec" in self.campaign.target.about.kinds:
            self.campaign.run(self.campaign.sparing_rust(list(self._deployed(rng))), "aimed")

    def _deployed(self, rng: Random) -> Iterator[Case]:
        kinds, left = sorted(self.campaign.change.deployments), DEPLOYED_EFFORT // self.options.shard.of
        for kind in itertools.cycle(kinds):
            number = _FIRST_NUMBER + rng.randrange(1 << 30)
            yield (case := generated(number, self.options.seed, self.options.tiers, DEPLOYED, (kind,)))
            if (left := left - _cost_of(case)) <= 0:
                return

    def _fresh(self, rng: Random) -> Case:
        number = _FIRST_NUMBER + rng.randrange(1 << 30)
        case = generated(number, self.options.seed, self.options.tiers, driver_of(number, self.options.drivers))
        return case if self.options.device == "cpu" else for_a_gpu(case, rng)
