"""Asks z3 whether a claim holds wherever its assumptions do."""

from collections.abc import Callable
from typing import Any

import z3

from radixspec.invariants.violation import Kind

from .evidence import Counterexample, Evidence
from .symbols import RAISES, Lifted, Outputs, Unliftable, Variables, among, declare, every, lift, symbol_of

HOLDS = "holds"
# z3's count of work, not seconds, so that a busy machine gets the same verdict. The largest proof needs under 1%.
WORK_LIMIT = 50_000_000
_READABLE_SIZES = (2, 4, 8, 32, 256, 4096)


def prove(
    variables: Variables,
    assume: Callable[[Any], Any],
    claim: Callable[[Any], Outputs],
    bounds: str,
    code: Lifted | None = None,
    kind: Kind = "contract",
) -> Evidence:
    """`claim` gives HOLDS, and any values worth showing in a counterexample. `code` is SGLang's, if it uses any."""
    question = _Question(variables)
    premise = question.lifted(lambda given: {HOLDS: assume(given)})
    question.add(premise(HOLDS))
    if code and not code.unliftable and (error := question.error_in(code)):
        raise Unliftable(error)  # only real values show whether that is the code's own doing
    conclusion = question.lifted(claim)
    parts = [premise, conclusion, *filter(None, [code])]
    method = "z3, SGLang's code lifted" if code else "z3, the spec lifted"
    if unliftable := next((part.unliftable for part in parts if part.unliftable), ""):
        method = f"enumerated, since the code cannot be lifted ({unliftable})"
        ranges = [f"{name} in {list(values)}" for name, values in variables.items() if type(values[0]) is int]
        bounds = ", ".join(ranges) or bounds
        question.keep_to_listed_values("Int")

    if (answer := question.solver.check()) != z3.sat:
        reason = "its assumptions cannot be met" if answer == z3.unsat else question.gave_up()
        return Evidence(method, bounds, undecided=reason)
    question.add(every(conclusion(HOLDS) != 0, *(part(RAISES) == "" for part in parts)) == 0)
    if (answer := question.solver.check()) != z3.sat:
        return Evidence(method, bounds, undecided="" if answer == z3.unsat else question.gave_up())

    value = question.small_model()
    inputs = {name: value(symbol) for name, symbol in question.symbols.items()}
    shown = [f"{name}: {value(conclusion(name))}" for name in conclusion.terms if name not in (HOLDS, RAISES)]
    errors = [f"it raises {error}" for part in parts if (error := value(part(RAISES)))]
    return Evidence(method, bounds, [Counterexample(inputs, "claim", tuple(errors or ["    ".join(shown)]), kind)])


class _Question:
    def __init__(self, variables: Variables) -> None:
        self.variables, self.symbols = variables, declare(variables)
        self.declarations = "".join(f"(declare-const {name} {s.sort})" for name, s in self.symbols.items())
        self.solver = z3.SimpleSolver()
        self.solver.set(rlimit=WORK_LIMIT, ctrl_c=False)
        self.keep_to_listed_values("String")

    def keep_to_listed_values(self, sort: str) -> None:
        for name, symbol in self.symbols.items():
            if symbol.sort == sort:
                self.add(among(symbol, self.variables[name]))

    def error_in(self, code: Lifted) -> str:
        if self.solver.check(self.parse(code(RAISES) != "")) != z3.sat:
            return ""
        return str(self.solver.model().eval(self.parse(code(RAISES)), model_completion=True).as_string())

    def lifted(self, function: Callable[[Any], Outputs]) -> Lifted:
        code = lift(function, self.variables)
        error = "" if code.unliftable else self.error_in(code)
        return lift(function, self.variables, error) if error else code

    def parse(self, value: Any) -> Any:
        term = symbol_of(value)
        script = f"{self.declarations}(declare-const it {term.sort})(assert (= it {term.term}))"
        return z3.parse_smt2_string(script)[0].arg(1)

    def add(self, condition: Any) -> None:
        self.solver.add(self.parse(condition))

    def gave_up(self) -> str:
        return f"z3 answered unknown ({self.solver.reason_unknown()})"

    def small_model(self) -> Callable[[Any], Any]:
        model = self.solver.model()
        numbers = [self.parse(symbol) for symbol in self.symbols.values() if symbol.sort == "Int"]
        for size in _READABLE_SIZES:
            if self.solver.check(*(z3.And(-size <= number, number <= size) for number in numbers)) == z3.sat:
                model = self.solver.model()
                break

        def value(symbol: Any) -> Any:
            found = model.eval(self.parse(symbol), model_completion=True)
            return (
                z3.is_true(found) if z3.is_bool(found) else found.as_long() if z3.is_int(found) else found.as_string()
            )

        return value
