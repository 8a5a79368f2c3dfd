"""Asks z3 whether a claim holds wherever its assumptions do.

Lifted code is believed only if real runs agree with it: one along each of its paths, and more at large values.
Otherwise the claim is checked on real runs alone, and is not called proved.
"""

from __future__ import annotations

import itertools
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import NamedTuple

import z3

from radixspec.invariants.violation import Kind

from .evidence import (
    Counterexample,
    Evidence,
    Inputs,
    Observe,
    Region,
    Results,
    Row,
    Study,
    digest,
    enumerated,
    is_whole,
    with_losses,
)
from .lifting import Lifted, lift
from .samples import LARGEST, is_number, listed, scattered
from .symbols import Outputs, Symbol, Value, Variables, among, declare, every, symbol_of

HOLDS = "holds"
FIELD = "field"  # an output by which a claim tells its kinds of counterexample apart
# z3's count of work, not seconds, so that a busy machine gets the same verdict. The largest proof needs under 1%.
WORK_LIMIT = 50_000_000
RUNS_TO_CONFIRM = 100
RUNS_IN_PLACE_OF_A_PROOF = 2_000
_READABLE_SIZES = (2, 4, 8, 32, 256, 4096, LARGEST)
Given = SimpleNamespace  # a value for each variable
Assumption = Callable[[Given], Value]


class _Undecided(Exception):
    pass


class _Solver:
    def __init__(self, variables: Variables) -> None:
        self.variables, self.symbols = variables, declare(variables)
        self.constants = {name: z3.Const(name, getattr(z3, f"{it.sort}Sort")()) for name, it in self.symbols.items()}
        self.numbers = [self.constants[name] for name, values in variables.items() if is_number(values)]
        self.sizes = [_within(self.numbers, size) for size in _READABLE_SIZES]
        self.z3 = z3.SimpleSolver()
        self.z3.set(rlimit=WORK_LIMIT, ctrl_c=False)
        for name, symbol in self.symbols.items():
            if symbol.sort == "String":
                self.add(among(symbol, variables[name]))

    def parse(self, value: Value) -> z3.ExprRef:
        symbol = symbol_of(value)
        script = f"(declare-const it {symbol.sort})(assert (= it {symbol.term}))"
        return z3.parse_smt2_string(script, decls=self.constants)[0].arg(1)

    def add(self, condition: Value) -> None:
        self.z3.add(self.parse(condition))

    def has_values(self, inputs: Inputs) -> Value:
        return every(*(self.symbols[name] == value for name, value in inputs.items()))

    def allows(self, *conditions: z3.ExprRef) -> bool:
        if (answer := self.z3.check(*conditions)) == z3.unknown:
            raise _Undecided(f"z3 answered unknown ({self.z3.reason_unknown()})")
        return bool(answer == z3.sat)

    def example(self, condition: Value) -> Inputs | None:
        """With small numbers, if there is such a one."""
        parsed = self.parse(condition)
        if not self.allows(parsed):
            return None
        model = self.z3.model()
        if any(self.z3.check(parsed, size) == z3.sat for size in self.sizes):
            model = self.z3.model()
        return {name: _plain(model.eval(it, model_completion=True)) for name, it in self.constants.items()}

    def all_values(self, names: Sequence[str]) -> list[Inputs]:
        """Of variables that have finitely many. In an order that does not depend on z3."""
        found = []
        self.z3.push()
        while self.allows():
            model = self.z3.model()
            found.append({name: _plain(model.eval(self.constants[name], model_completion=True)) for name in names})
            self.add(self.has_values(found[-1]) == 0)
        self.z3.pop()
        return sorted(found, key=repr)

    def smallest_example(self, condition: Value) -> Inputs | None:
        """Its largest number is as small as can be, and then each in turn, since a case is built from them."""
        if (point := self.example(condition)) is None:
            return None
        most = max((abs(value) for value in point.values() if type(value) is int), default=0)
        self.z3.push()
        self.add(condition)
        for numbers in (self.numbers, *([each] for each in self.numbers)):
            size = bisect_left(range(min(most, LARGEST)), True, key=lambda it: self.allows(_within(numbers, it)))
            self.z3.add(_within(numbers, size if size < LARGEST else most))
        smallest = self.example(True)
        self.z3.pop()
        return smallest or point

    def examples_of_paths(self, lifted: Lifted, where: Value = True) -> tuple[list[Inputs], str]:
        """An input for each path that can be taken, and why one of these could not be followed, if so."""
        found = [(self.example(Symbol(condition, "Bool") & where), refusal) for condition, refusal in lifted.paths]
        taken = [(point, refusal) for point, refusal in found if point is not None]
        return [point for point, _ in taken], max((refusal for _, refusal in taken), default="")

    def evaluator(self, term: Value) -> Callable[[Inputs], Value]:
        parsed = self.parse(term)

        def evaluate(point: Inputs) -> Value:
            model = z3.Model()
            for name, constant in self.constants.items():
                value = point[name]
                model.update_value(constant, z3.StringVal(value) if isinstance(value, str) else value)
            return _plain(model.eval(parsed, model_completion=True))

        return evaluate


def _within(numbers: Sequence[z3.ExprRef], size: int) -> z3.ExprRef:
    return z3.And(*(z3.And(-size <= number, number <= size) for number in numbers))


def _plain(value: z3.ExprRef) -> Value:
    return z3.is_true(value) if z3.is_bool(value) else value.as_long() if z3.is_int(value) else value.as_string()


def _lift(function: Callable[[Given], Outputs], variables: Variables) -> Lifted:
    return lift(lambda **values: function(Given(**values)), variables)


def _assuming(variables: Variables, assume: Assumption) -> _Solver:
    solver, premise = _Solver(variables), _lift(lambda given: {HOLDS: assume(given)}, variables)
    if refusal := max(refusal for _, refusal in premise.paths):
        raise _Undecided(f"its assumptions cannot be lifted ({refusal})")
    solver.add(Symbol(*premise.terms[HOLDS]) != 0)
    if not solver.allows():
        raise _Undecided("its assumptions cannot be met")
    return solver


def _sample(variables: Variables, assume: Assumption, constants: Sequence[int], count: int) -> list[Inputs]:
    tried = itertools.islice(scattered(variables, constants), 20 * count)
    return list(itertools.islice((point for point in tried if assume(Given(**point))), count))


def _in_place_of_a_proof(variables: Variables, assume: Assumption, constants: Sequence[int]) -> list[Inputs]:
    small = [point for point in listed(variables) if assume(Given(**point))]
    return small + _sample(variables, assume, constants, RUNS_IN_PLACE_OF_A_PROOF)


def _distinct(points: Sequence[Inputs]) -> list[Inputs]:
    return list({repr(point): point for point in points}.values())


class Code(NamedTuple):
    """What SGLang's code computes."""

    variables: Variables
    outputs: Variables
    assume: Assumption
    rows: Sequence[Row]  # real runs
    definition: str = ""  # a term that is true where the outputs are the code's
    unliftable: str = ""


@dataclass(frozen=True, eq=False)
class LiftedStudy(Study):
    """Its probe runs on symbols too, and its obligations take the `Code`. Only integers are symbolic."""

    variables: Variables = field(default_factory=dict)
    outputs: Variables = field(default_factory=dict)
    assume: Assumption = bool

    def settle(self, observe: Observe) -> Results:
        try:
            code = self._lifted(observe)
        except _Undecided as reason:
            return {each.__name__: Evidence("not run", "", undecided=str(reason)) for each in self.obligations}
        whole = code._replace(rows=[row for row in code.rows if is_whole(row)])
        return with_losses({each.__name__: each(whole) for each in self.obligations}, code.rows)

    def _lifted(self, observe: Observe) -> Code:
        solver, outputs = _assuming(self.variables, self.assume), declare(self.outputs)
        numbers = {name: values for name, values in self.variables.items() if is_number(values)}
        possible = solver.all_values([name for name in self.variables if name not in numbers])
        task = {"probe": self.probe, "numbers": numbers, "outputs": list(outputs)}
        points, constants, clauses, refusals = [], set(), [], [""]
        for row in observe("lifted:lift_probe", [task | {"flags": each} for each in possible]):
            lifted = Lifted(*row.seen.get("lifted", ({}, [("true", "it fails on symbolic values")], [])))
            where = solver.has_values(row.inputs["flags"])
            examples, refusal = solver.examples_of_paths(lifted, where)
            points += [point for point in examples if all(abs(point[name]) <= LARGEST for name in numbers)]
            constants.update(lifted.constants)
            refusals.append(refusal)
            clauses.append(every(where, *(outputs[name] == Symbol(*term) for name, term in lifted.terms.items())))
        if not (unliftable := max(refusals)):
            points += _sample(self.variables, self.assume, sorted(constants), RUNS_TO_CONFIRM)
            rows = observe(self.probe, _distinct(points))
            definition = f"(or {' '.join(clause.term for clause in clauses)})"
            agrees = _Solver({**self.variables, **self.outputs}).evaluator(Symbol(definition, "Bool"))
            if all(is_whole(row) and agrees(row.inputs | row.seen) for row in rows):
                return Code(self.variables, self.outputs, self.assume, rows, definition)
            unliftable = "real runs differ from the lifted ones"
        points += _in_place_of_a_proof(self.variables, self.assume, sorted(constants))
        rows = observe(self.probe, _distinct(points))
        return Code(self.variables, self.outputs, self.assume, rows, unliftable=unliftable)


def prove(variables: Variables, assume: Assumption, claim: Callable[[Given], Outputs], bounds: str) -> Evidence:
    """A claim about the spec alone. It gives HOLDS, and any values worth showing in a counterexample."""
    try:
        solver, lifted = _assuming(variables, assume), _lift(claim, variables)
        points, unliftable = solver.examples_of_paths(lifted)
        points += _sample(variables, assume, lifted.constants, RUNS_TO_CONFIRM)
        if not unliftable:
            holds = solver.evaluator(Symbol(*lifted.terms[HOLDS]) != 0)
            if all(holds(point) != bool(_run(claim, Row(point, {}), "contract")) for point in points):
                return _solve(solver, lifted, claim, Evidence("z3, the spec lifted", bounds), "contract", (), "")
    except _Undecided as reason:
        return Evidence("z3, the spec lifted", bounds, undecided=str(reason))
    points += _in_place_of_a_proof(variables, assume, lifted.constants)
    rows = [Row(point, {}) for point in _distinct(points)]
    return _check(rows, claim, "contract", unliftable or "real runs differ from the lifted ones")


def prove_of(
    code: Code, claim: Callable[[Given], Outputs], bounds: str, kind: Kind = "contract", where: Assumption = bool
) -> Evidence:
    """A claim about SGLang's code, on those of its inputs for which `where` holds."""
    rows = [row for row in code.rows if where(Given(**row.inputs))]
    if code.unliftable:
        return _check(rows, claim, kind, code.unliftable)
    evidence, variables = Evidence("z3, SGLang's code lifted", bounds), {**code.variables, **code.outputs}
    try:
        solver = _assuming(variables, lambda given: code.assume(given) and where(given))
        solver.add(Symbol(code.definition, "Bool"))
        lifted = _lift(claim, variables)
        if refusal := max(refusal for _, refusal in lifted.paths):
            return _check(rows, claim, kind, refusal)
        return _solve(solver, lifted, claim, evidence, kind, list(code.outputs), digest(code.definition))
    except _Undecided as reason:
        return evidence._replace(undecided=str(reason))


def _solve(
    solver: _Solver,
    lifted: Lifted,
    claim: Callable[[Given], Outputs],
    evidence: Evidence,
    kind: Kind,
    outputs: Sequence[str],
    code: str,
) -> Evidence:
    solver.add(Symbol(*lifted.terms[HOLDS]) == 0)
    its_field = Symbol(*lifted.terms[FIELD]) if FIELD in lifted.terms else "claim"

    def is_in(region: Region) -> Value:
        name, inputs = region
        limits = (among(solver.symbols.get(each), values) for each, values in inputs.items())
        return every(its_field == name, *limits)

    def one_for_each_field(regions: list[Region]) -> Iterator[Counterexample]:
        while (point := solver.smallest_example(every(*(is_in(region) == 0 for region in regions)))) is not None:
            seen = {name: point.pop(name) for name in outputs}
            if not (found := _run(claim, Row(point, seen), kind)):
                raise _Undecided("z3's counterexample is none for the claim as it really runs")
            yield found[0]._replace(code=code)
            if any(region == (found[0].field, {}) for region in regions):
                return
            regions.append((found[0].field, {}))

    def outside(regions: Sequence[Region]) -> Evidence:
        try:
            return evidence._replace(counterexamples=list(one_for_each_field(list(regions))), outside=outside)
        except _Undecided as reason:
            return evidence._replace(undecided=str(reason))

    return outside([])


def _run(claim: Callable[[Given], Outputs], row: Row, kind: Kind) -> list[Counterexample]:
    try:
        outputs = dict(claim(Given(**row.inputs, **row.seen)))
    except Exception as error:
        return [Counterexample(row.inputs, f"raises {type(error).__name__}", (f"it raises {error!r}",))]
    if outputs.pop(HOLDS):
        return []
    name = outputs.pop(FIELD, "claim")
    return [Counterexample(row.inputs, name, ("    ".join(f"{key}: {it}" for key, it in outputs.items()),), kind)]


def _check(rows: Sequence[Row], claim: Callable[[Given], Outputs], kind: Kind, reason: str) -> Evidence:
    def size(row: Row) -> int:
        return max((abs(value) for value in row.inputs.values() if type(value) is int), default=0)

    evidence = enumerated(sorted(rows, key=size), lambda row: _run(claim, row, kind))
    largest = max(map(size, rows), default=0)
    return evidence._replace(
        method=f"enumerated, since the code cannot be lifted ({reason})",
        bounds=f"{evidence.bounds}, on small numbers and on a sample of those up to {largest:,}",
    )
