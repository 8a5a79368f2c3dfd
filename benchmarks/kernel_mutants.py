"""One-line mutants of SGLang's copy and allocator kernels, against the first cases of `check --device emulated`.

usage: python benchmarks/kernel_mutants.py [COUNT] [SEED]
One that does not build is passed over. Whether a survivor changes behaviour is for the reader to say.
"""

import ast
import re
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from random import Random

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from scratch import INSTALLED, scratch_sglang, writable

from radixspec.differential.errors import NOT_EMULATED, CannotCheck
from radixspec.differential.formats.config import TIERS
from radixspec.differential.formats.known import load_known
from radixspec.differential.generate.gpu import gpu_cases
from radixspec.differential.generate.mutants import mutants_of
from radixspec.differential.runner.messages import Run, Setup
from radixspec.differential.runner.target import started

CASES = 30
TRITON = "ops/memory/allocator.py"
CPP = {
    "jit/csrc/kvcacheio/hicache.cuh": "load_vec store_vec hicache_transfer_per_layer hicache_transfer_all_layer",
    "jit/csrc/kvcacheio/relayout.cuh": "hicache_relayout_kernel",
    "jit/csrc/kvcacheio/staged_write_back.cuh": "for_each_contiguous_page_run copy_page_first_pages_fallback",
    "jit/csrc/kvcacheio/transfer_mamba.cuh": "transfer_mamba_load_kernel transfer_mamba_backup_kernel",
    "jit/csrc/elementwise/kvcache.cuh": "store_kvcache_kernel",
}
SWAPS = [
    (r" \+ ", " - "), (r" - ", " + "), (r" \* ", " + "), (r" / ", " % "), (r" % ", " / "), (r" < ", " <= "),
    (r" <= ", " < "), (r" >= ", " > "), (r" == ", " != "), (r" != ", " == "), (r" \+= ", " += 2 * "), (r"\b0\b", "1"),
    (r"\b1\b", "2"), (r"src(?!.* = )", "dst"), (r"dst(?!.* = )", "src"), (r"(?<=_)v\b(?!.* = )", "k"),
    (r"\bv_(?!.* = )", "k_"), (r"\b[\w:]*store_\w+(<.*?>)?\(.*;", ";"),
]  # fmt: skip
_NOT_RUN = re.compile(r"\s*(//|#|using|static_assert|assert|RuntimeCheck|\")")


def cpp_mutants(file):
    source = (INSTALLED / "kernels" / file).read_text()
    for name in CPP[file].split():
        body = re.search(rf"\b{name}\(.*?\{{\n(.*?)\n\}}", source, re.DOTALL)
        for line in re.finditer(r".+", body[1]):
            for pattern, new in SWAPS * (not _NOT_RUN.match(line[0])):
                for found in re.finditer(pattern, line[0].partition("//")[0]):
                    start, end = (body.start(1) + line.start() + at for at in found.span())
                    yield file, source[:start] + new + source[end:]


def triton_mutants():
    source = (path := INSTALLED / "kernels" / TRITON).read_text()
    starts = [0, 0, *(it.end() for it in re.finditer("\n", source))]
    for mutant in (it for it in mutants_of(path) if it.function.name.endswith("_kernel")):
        old, text = mutant.original, ast.unparse(mutant.replacement)
        start, end = starts[old.lineno] + old.col_offset, starts[old.end_lineno] + old.end_col_offset
        yield TRITON, source[:start] + (text if isinstance(old, ast.stmt) else f"({text})") + source[end:]


def verdict(target, is_new_worker):
    for number, case in enumerate(gpu_cases(0, TIERS)[:CASES]):
        try:
            failure = target.outcome(Run(case, layout=int(is_new_worker))).worst()
        except CannotCheck as error:
            return "unbuilt" if str(error).startswith(NOT_EMULATED) else f"survived ({error})"
        if failure:
            return f"killed by {failure.violation.check} in case {number}"
    return "survived"


def main(count=60, seed=2027):
    mutants = [*triton_mutants(), *(each for file in CPP for each in cpp_mutants(file))]
    Random(seed).shuffle(mutants)
    verdicts = []
    with ExitStack() as running:
        copy = scratch_sglang(Path(running.enter_context(tempfile.TemporaryDirectory())))
        paths = {file: writable(copy, file, "kernels") for file in (TRITON, *CPP)}
        setup = Setup(str(copy), ("python",), "emulated", TIERS, 1, load_known())
        shared = running.enter_context(started(setup))
        assert verdict(shared, True) == "survived"
        for file, text in mutants:
            original = paths[file].read_text()
            paths[file].write_text(text)
            # C++ is read by each new worker, and Python only by a new server.
            with started(setup) if file == TRITON else ExitStack() as own:
                result = verdict(own if file == TRITON else shared, file != TRITON)
            paths[file].write_text(original)
            pairs = enumerate(zip(original.splitlines(), text.splitlines(), strict=False), 1)
            line, (old, new) = next(it for it in pairs if it[1][0] != it[1][1])
            print(f"{result}: {Path(file).name}:{line}  {old.strip()}  ->  {new.strip()}", flush=True)
            verdicts += [result.startswith("killed")] * (result != "unbuilt")
            if len(verdicts) == count:
                break
    print(f"killed {sum(verdicts)} of {len(verdicts)}, drawn from {len(mutants)}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
