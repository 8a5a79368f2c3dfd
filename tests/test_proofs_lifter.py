"""The lifter computes what Python does or refuses, and what it refuses is never called proved."""

import importlib.util
import itertools
import os
import random
import subprocess
import sys

import pytest
import z3

from radixspec.invariants.proofs.lifting import lift
from radixspec.invariants.proofs.solver import HOLDS, prove

NUMBERS = {"a": range(4), "b": range(4)}
HELPERS = """
import copy, contextlib, functools, json, numbers, operator

def swallowing(function, default):
    try:
        return function()
    except BaseException:
        return default

def kind(value):
    match value:
        case True: return 3
        case int(): return 1
        case _: return 2

def literal(value):
    match value:
        case 1 | 2: return 5
        case other: return other

@functools.singledispatch
def dispatched(value): return 0
dispatched.register(int)(lambda value: 1)
"""
EXACT = [
    "{} + {}", "{} - {}", "{} * {}", "{} // {}", "{} % {}", "-{}", "abs({})", "min({}, {})", "max({}, {})", "int({})",
    "{} < {}", "{} >= {}", "{} == {}", "{} != {}", "not {}", "{} and {}", "{} or {}", "{} if {} else {}", "bool({})",
    "isinstance({}, int)", "isinstance({}, bool)", "isinstance({}, numbers.Integral)", "type({}) is int",
    "{}.__class__ is bool", "{} is True", "{} is not False", "{} is None", "{} in (1, 3)", "literal({})",
    "swallowing(lambda: {} // {}, 7)", "{} < float('inf')",
]  # fmt: skip
INSPECTING = [
    "{} is {}", "callable({})", "hasattr({}, 'real')", "hasattr({}, 'term')", "len(repr({}))", "len(str({}))",
    "len(f'{{{}}}')", "len('%s' % {})", "{} > 1.5", "{} in {{1, 3}}", "{{2: 1}}.get({}, 0)", "kind({})",
    "dispatched({})", "swallowing(lambda: {}.bit_length(), 9)", "swallowing(lambda: {} ** 2, 9)", "{} << 1",
    "swallowing(lambda: len(json.dumps([{}])), 9)", "swallowing(lambda: [0, 1][{}], 9)", "copy.copy({})",
    "int in map(type, [{}])", "operator.is_({}, True)", "eval('lambda x: type(x) is int')({})", "{} & 1",
]  # fmt: skip


def module_of(folder, expressions):
    path = folder / "programs.py"
    path.write_text(HELPERS + "PROGRAMS = [\n" + "".join(f"lambda a, b: {each},\n" for each in expressions) + "]\n")
    spec = importlib.util.spec_from_file_location("programs", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def expression(chance, forms, depth):
    if not depth:
        return chance.choice(["a", "a", "b", "b", "(0)", "(2)", "(-3)", "(True)"])
    return f"({chance.choice(forms).format(*(expression(chance, forms, chance.randrange(depth)) for _ in 'xyz'))})"


def value_of(term, sort, a, b):
    script = f"(declare-const it {sort})(assert (= it (let ((a (- {a + 9} 9)) (b (- {b + 9} 9))) {term})))"
    value = z3.simplify(z3.parse_smt2_string(script)[0].arg(1))
    return z3.is_true(value) if sort == "Bool" else value.as_long()


@pytest.mark.filterwarnings("ignore::SyntaxWarning")
@pytest.mark.parametrize("forms", [EXACT, EXACT + INSPECTING], ids=["exact", "inspecting"])
def test_random_program_is_lifted_rightly_or_refused(forms, tmp_path):
    chance = random.Random(1)
    texts = [form.format(*names) for form in forms for names in ("aba", ("(a > 1)", "b", "a"))]
    texts += [expression(chance, forms, 3) for _ in range(150)]
    for text, program in zip(texts, module_of(tmp_path, texts).PROGRAMS, strict=True):
        lifted = lift(lambda a, b, program=program: {"value": program(a, b)}, NUMBERS)
        for a, b in itertools.product((-4, 0, 1, 2), (-3, 0, 1)):
            (refusal,) = [refusal for condition, refusal in lifted.paths if value_of(condition, "Bool", a, b)]
            if not refusal:
                assert value_of(*lifted.terms["value"], a, b) == program(a, b), (text, a, b)
            elif forms is EXACT:
                with pytest.raises(ZeroDivisionError):
                    program(a, b)


def test_false_claims_are_refuted_and_true_ones_that_cannot_be_lifted_are_only_checked(tmp_path):
    false = [
        "not isinstance(a, int)",
        "(a > 0) is not True",
        "1 // a < 2",
        "a % b != 99 + b * b",
        "str(a + 0) != '' and a != 4242",
    ]
    true = ["len(str(a)) > 0", "swallowing(lambda: a.bit_length() >= 0, True)", "hasattr(a, 'real')"]
    for text, program in zip(false + true, module_of(tmp_path, false + true).PROGRAMS, strict=True):
        evidence = prove(NUMBERS, lambda _: True, lambda x, program=program: {HOLDS: program(x.a, x.b)}, "")
        assert bool(evidence.counterexamples) == (text in false), text
        assert text in false or evidence.strength == "checked", text


def test_lifted_terms_do_not_depend_on_the_hash_seed(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("""from radixspec.invariants.proofs import lifting
from radixspec.models.tree.insert import divide_overlap
numbers = dict.fromkeys(["start", "end", "floor", "shared"], [0])
print(lifting.lift(lambda **it: {"cut": divide_overlap(*it.values(), True)[1]}, numbers).terms)""")
    runs = [os.environ | {"PYTHONHASHSEED": seed} for seed in "12"]
    (terms,) = {subprocess.check_output([sys.executable, script], env=env) for env in runs}
    assert b"ite" in terms
