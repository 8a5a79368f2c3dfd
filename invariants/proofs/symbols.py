"""Runs ordinary Python on symbolic values, and gives what it computes as SMT-LIB terms.

A truth test on a symbol forks: the function is run again for each answer, and the results are merged.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import reduce
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn

from .orderings import CONSTANT, Orderings, Sum, combine, negation

MOST_PATHS = 2_000
MOST_QUESTIONS_ON_A_PATH = 1_000
RAISES = "raises"  # an output of every lifted function: the error, or "" for none
# Each variable's values. An integer's are only the bounds for code that has to be enumerated.
Variables = Mapping[str, Sequence[Any]]
Outputs = Mapping[str, Any]
BOOLEAN = (False, True)


class Unliftable(BaseException):
    """The code needs a concrete value. Not an Exception, so that the code cannot swallow it."""


def _operator(template: str, at_infinity: Any = None, signs: tuple[int, int] | None = None, offset: int = 0) -> Any:
    """With `signs`, the result is linear in its operands. For a comparison, that sum is then at most zero."""
    sort = "Bool" if template[1] in "<>" else "Int"

    def apply(left: Any, right: Any) -> Any:
        if isinstance(right, float) and right == math.inf and at_infinity is not None:
            return at_infinity
        left, right = symbol_of(left), symbol_of(right)
        result = Symbol(template.format(a=_integer(left), b=_integer(right)), sort)
        if signs and left.sort == right.sort == "Int" and left.linear is not None and right.linear is not None:
            result.linear = combine(combine({CONSTANT: offset}, left.linear, signs[0]), right.linear, signs[1])
        return result

    return apply


def _connective(name: str) -> Callable[[Any, Any], Any]:
    def apply(left: Any, right: Any) -> Any:
        if {symbol_of(left).sort, symbol_of(right).sort} != {"Bool"}:
            raise Unliftable("it works on the bits of a number")
        return Symbol(f"({name} {symbol_of(left).term} {symbol_of(right).term})", "Bool")

    return apply


# Python rounds down, and SMT-LIB does so only for a positive divisor.
_QUOTIENT = "(ite (> {b} 0) (div {a} {b}) (div (- {a}) (- {b})))"


class Symbol:
    def __init__(self, term: str, sort: str, linear: Sum | None = None) -> None:
        self.term, self.sort, self.linear = term, sort, linear
        self.equates: tuple[Symbol, Any] | None = None

    __add__ = __radd__ = _operator("(+ {a} {b})", math.inf, (1, 1))
    __sub__ = _operator("(- {a} {b})", signs=(1, -1))
    __rsub__ = _operator("(- {b} {a})", signs=(-1, 1))
    __mul__ = __rmul__ = _operator("(* {a} {b})")
    __floordiv__ = _operator(_QUOTIENT)
    __mod__ = _operator("(- {a} (* {b} " + _QUOTIENT + "))")
    __lt__ = _operator("(< {a} {b})", True, (1, -1), 1)
    __le__ = _operator("(<= {a} {b})", True, (1, -1))
    __gt__ = _operator("(> {a} {b})", False, (-1, 1), 1)
    __ge__ = _operator("(>= {a} {b})", False, (-1, 1))
    __and__ = __rand__ = _connective("and")
    __or__ = __ror__ = _connective("or")

    def __neg__(self) -> Any:
        return 0 - self

    def __eq__(self, other: object) -> Any:
        if other is None or (self.sort == "String") != (symbol_of(other).sort == "String"):
            return False
        left, right, _ = _alike(self, other)
        equal = Symbol(f"(= {left} {right})", "Bool")
        equal.equates = (self, other) if self.sort == "Int" and self.linear is not None else None
        return left == right or equal

    def __ne__(self, other: object) -> Any:
        return choose(self == other, False, True)

    def __bool__(self) -> bool:
        if self.equates:
            left, right = self.equates
            return bool(left <= right and left >= right)
        if self.sort == "Bool":
            return _path.get().answer(self)
        return not self == ("" if self.sort == "String" else 0)  # noqa: SIM201

    def __index__(self) -> NoReturn:
        raise Unliftable("it needs a concrete value")

    __hash__ = __index__


def symbol_of(value: Any) -> Symbol:
    if isinstance(value, Symbol):
        return value
    if isinstance(value, bool):
        return Symbol(str(value).lower(), "Bool")
    if isinstance(value, int):
        return Symbol(str(value) if value >= 0 else f"(- {-value})", "Int", {CONSTANT: value})
    if isinstance(value, str):
        return Symbol('"' + value.replace('"', '""') + '"', "String")
    raise Unliftable(f"it computes with a {type(value).__name__}")


def _integer(value: Any) -> str:
    symbol = symbol_of(value)
    if symbol.sort == "String":
        raise Unliftable("it computes with text")
    return f"(ite {symbol.term} 1 0)" if symbol.sort == "Bool" else symbol.term


def _alike(one: Any, other: Any) -> tuple[str, str, str]:
    one, other = symbol_of(one), symbol_of(other)
    return (one.term, other.term, one.sort) if one.sort == other.sort else (_integer(one), _integer(other), "Int")


def choose(condition: Any, then: Any, otherwise: Any) -> Any:
    """`then if condition else otherwise`, without a fork."""
    if not isinstance(condition, Symbol):
        return then if condition else otherwise
    left, right, sort = _alike(then, otherwise)
    return then if left == right else Symbol(f"(ite {condition.term} {left} {right})", sort)


def every(*conditions: Any) -> Any:
    return reduce(lambda both, condition: both & condition, conditions, True)


def implies(premise: Any, conclusion: Any) -> Any:
    return choose(premise, conclusion, True)


class _Path:
    def __init__(self, given: list[bool]) -> None:
        self.given = given
        self.answers: dict[str, bool] = {}
        self.orderings = Orderings()
        self.questions = 0

    def answer(self, question: Symbol) -> bool:
        self.questions += 1
        if self.questions > MOST_QUESTIONS_ON_A_PATH:
            raise Unliftable("it loops over a symbolic value")
        if question.term in self.answers:
            return self.answers[question.term]
        meanings = {} if question.linear is None else {True: question.linear, False: negation(question.linear)}
        for answer, meaning in meanings.items():
            if self.orderings.implies(meaning):
                return answer
        depth = len(self.answers)
        answer = self.answers[question.term] = self.given[depth] if depth < len(self.given) else True
        if meanings:
            self.orderings.learn(meanings[answer])
        return answer


_path: ContextVar[_Path] = ContextVar("path")


def _merge_paths(function: Callable[[], Outputs], symbolic: bool = True) -> dict[str, Any]:
    paths = 0
    of_a_path = (Exception, Unliftable) if symbolic else (AssertionError,)

    def explore(given: list[bool]) -> dict[str, Any]:
        nonlocal paths
        if (paths := paths + 1) > MOST_PATHS and symbolic:
            raise Unliftable(f"it has more than {MOST_PATHS} paths")
        path = _Path(given)
        token = _path.set(path)
        try:
            merged = {**function(), RAISES: ""}
        except of_a_path as error:
            # The solver decides whether this path can be taken.
            merged = {RAISES: ascii(f"{type(error).__name__}: {error}".removeprefix("Unliftable: ")[:120])[1:-1]}
        finally:
            _path.reset(token)
        questions, answers = list(path.answers), list(path.answers.values())
        for depth in reversed(range(len(given), len(questions))):
            other, fork = explore([*answers[:depth], False]), Symbol(questions[depth], "Bool")
            merged = other | {name: choose(fork, value, other.get(name, value)) for name, value in merged.items()}
        return merged

    return explore([])


def formula(function: Callable[[], Any]) -> Any:
    """A value, or each of a tuple's, as one term, so that the forks behind it do not multiply the caller's."""

    def numbered() -> Outputs:
        value = function()
        return {str(index): part for index, part in enumerate(value)} if isinstance(value, tuple) else {"": value}

    merged = _merge_paths(numbered)
    if not isinstance(error := merged.pop(RAISES), str) or error:
        raise Unliftable("a part of it raises on symbolic values")
    return merged[""] if "" in merged else tuple(merged.values())


def declare(variables: Variables) -> dict[str, Symbol]:
    sorts = {name: symbol_of(values[0]).sort for name, values in variables.items()}
    return {name: Symbol(name, sort, {name: 1} if sort == "Int" else None) for name, sort in sorts.items()}


def among(symbol: Any, values: Sequence[Any]) -> Any:
    return reduce(lambda either, value: either | (symbol == value), values, False)


class Lifted(NamedTuple):
    terms: dict[str, tuple[str, str]]  # each output's term and sort
    unliftable: str = ""  # if set, why the terms cover only the variables' listed values

    def __call__(self, name: str) -> Any:
        """An output that no path reaches has any value, since every path then raises."""
        return Symbol(*self.terms[name]) if name in self.terms else 0


def lift(function: Callable[[Any], Outputs], variables: Variables, unliftable: str = "") -> Lifted:
    """`function` takes a namespace of the variables. If it cannot run on symbols, it runs on every listed value."""
    symbols = declare(variables)

    def concrete(name: str) -> Any:
        *others, last = variables[name]
        symbol = Symbol(name, symbols[name].sort)  # not linear, so that each value costs one fork
        return next((value for value in others if symbol == value), last)

    def written(outputs: Outputs) -> dict[str, tuple[str, str]]:
        return {name: (symbol_of(value).term, symbol_of(value).sort) for name, value in outputs.items()}

    if not unliftable:
        try:
            return Lifted(written(_merge_paths(lambda: function(SimpleNamespace(**symbols)))))
        except Unliftable as reason:
            unliftable = str(reason)
    outputs = _merge_paths(lambda: function(SimpleNamespace(**{name: concrete(name) for name in symbols})), False)
    return Lifted(written(outputs), unliftable)
