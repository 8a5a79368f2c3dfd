"""Which statements and branches of SGLang ran. Chosen files are compiled with a probe before each."""

from __future__ import annotations

import ast
import builtins
import sys
import zlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType, FrameType, ModuleType
from typing import Any

# Below the sglang package.
CORE_FILES = tuple(
    f"srt/mem_cache/unified_cache/{name}.py"
    for name in ("unified_tree_core", "components/base", "components/full", "components/swa", "components/mamba")
)
_OTHER_FILES = """
    evict_policy unified_radix_cache unified_cache/unified_cache_linker unified_cache/session_ref_tracker
    allocator/base allocator/token allocator/paged allocator/swa allocator/mamba
    hybrid_cache/hybrid_cache_controller buffer_mode/pipeline l2_transfer hicache_storage
    pool_host/base pool_host/group pool_host/mha pool_host/mamba
"""
CACHE_FILES = (
    *CORE_FILES,
    *(f"srt/mem_cache/{name}.py" for name in _OTHER_FILES.split()),
    "srt/managers/cache_controller.py",
)
# By file: the functions in which the scheduler meets the cache, as a pattern. They admit requests, prepare batches,
# process results, abort, retract and prefetch.
SCHEDULER_FILES = {
    "srt/managers/scheduler.py": (
        r"init_req_max_new_tokens|.*prefetch_(kvcache|retries|after_device_hit_loss)|_retry_storage_prefetch"
        r"|_add_request_to_queue|_abort_(on_queued_limit|waiting|chunked)|abort_request|.*chunked_(request|abort)"
        r"|_process_hicache_events|get_next_batch_to_run|get_num_allocatable_reqs|_drop_unadmitted_match"
        r"|_get_new_batch_prefill_raw|still_in_batch|_reqs_finishing_inflight|update_running_batch"
        r"|flush_cache|_retract_batches"
    ),
    "srt/managers/scheduler_components/prefill_admission.py": r"(?!.*(dllm|tile|shard|replay|bidir)).*",
    "srt/managers/scheduler_components/request_retirer.py": r".*",
    "srt/managers/scheduler_components/batch_result_processor.py": (
        r"process_batch_result_(prefill|decode)|_flush_prefill|_release_finished_req|_handle_finish_state_updated_req"
        r"|_?mamba_(?!.*spec).*"
    ),
    "srt/managers/schedule_batch.py": (
        r".*retract.*|prepare_for_(extend|decode)|(?!.*spec).*mamba.*|.*evict.*|mix_with_running|check_decode_mem"
        r"|new_tokens_required_next_decode|_advance_state_tracking"
    ),
    "srt/mem_cache/common.py": r"(match|checkpoint|release)_kv_cache|_release_overallocated.*|storage_prefetch_end",
}
_OF_DEPLOYMENTS = """
    disaggregation/prefill disaggregation/decode disaggregation/decode_hicache_mixin managers/scheduler_pp_mixin
    managers/scheduler_components/dynamic_chunk_sizer mem_cache/allocation mem_cache/pool_host/mla
    mem_cache/pool_host/dsa mem_cache/hybrid_cache/hybrid_pool_assembler mem_cache/storage/fast_file/fast_file_store
    speculative/spec_utils
"""
DEPLOYMENT_FILES = tuple(f"srt/{name}.py" for name in _OF_DEPLOYMENTS.split())
CACHE_CODE = ("srt/mem_cache/", "srt/session/", "srt/managers/cache_controller.py", *SCHEDULER_FILES, *DEPLOYMENT_FILES)
_PROBE = "_radixspec_reached"
reached: set[int] = set()
kernels: set[str] = set()  # the emulated ones that ran: Triton's by name, and the others by source file
lines: dict[tuple[str, int, str], None] = {}  # while a cause is looked for: each with its file and function, in order
_traced: set[str] = set()
Traces = tuple[set[int], dict[tuple[str, int, str], None]]


def take_traces() -> Traces:
    """In a rank's own process."""
    traces = set(reached), dict(lines)
    reached.clear()
    lines.clear()
    return traces


def add_traces(traces: Traces) -> None:
    reached.update(traces[0])
    lines.update(traces[1])


def point(file: str, line: int, untaken: bool = False) -> int:
    """The statement at that line ran; or with `untaken`, it was an `if` without an `else`, and its test failed."""
    return zlib.crc32(file.encode()) << 21 | line << 1 | untaken


def _blocks(node: ast.AST, in_function: bool = False) -> Iterator[list[ast.stmt]]:
    in_function |= isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
    for name in ("body", "orelse", "finalbody", "handlers", "cases"):
        block = getattr(node, name, [])
        for child in block:
            yield from _blocks(child, in_function)
        if in_function and block and isinstance(block[0], ast.stmt):
            yield block


def _does_something(statement: ast.stmt) -> bool:
    return not (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant))


def statements(tree: ast.AST) -> list[ast.stmt]:
    """Those in functions, since the rest runs at import."""
    return [statement for block in _blocks(tree) for statement in block if _does_something(statement)]


def own_lines(statement: ast.stmt) -> range:
    """Without the lines of the statements nested in it."""
    body = getattr(statement, "body", None)
    end = body[0].lineno if body else (statement.end_lineno or 0) + 1
    return range(statement.lineno, max(end, statement.lineno + 1))


def _probe(file: str, at: ast.stmt, untaken: bool = False) -> ast.stmt:
    call = ast.Call(ast.Name(_PROBE, ast.Load()), [ast.Constant(point(file, at.lineno, untaken))], [])
    return ast.fix_missing_locations(ast.copy_location(ast.Expr(call), at))


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        tree, file = ast.parse(self.get_data(self.path), self.path), _file_of(fullname, self.is_package(fullname))
        for block in list(_blocks(tree)):
            for statement in block:
                if isinstance(statement, ast.If) and not statement.orelse:
                    statement.orelse = [_probe(file, statement, untaken=True)]
            block[:] = [each for it in block for each in ([_probe(file, it), it] if _does_something(it) else [it])]
        self.code_with_probes = compile(tree, self.path, "exec", dont_inherit=True)
        return self.code_with_probes


def _file_of(module: str, is_package: bool) -> str:
    return module.removeprefix("sglang.").replace(".", "/") + ("/__init__.py" if is_package else ".py")


class _Finder:
    def __init__(self, files: Collection[str]) -> None:
        self.files = files

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not name.startswith("sglang.") or not any(_file_of(name, it) in self.files for it in (False, True)):
            return None
        if (spec := PathFinder.find_spec(name, path)) and spec.origin:
            spec.loader = _Loader(name, spec.origin)
        return spec


def trace(files: Collection[str]) -> None:
    """Call it before SGLang is imported."""
    _traced.update(files)
    setattr(builtins, _PROBE, reached.add)
    sys.meta_path.insert(0, _Finder(files))


@contextmanager
def by_line(path: str) -> Iterator[None]:
    """For Triton's interpreter, which compiles a kernel again from its source, and so without probes."""
    file = next((file for file in _traced if path.endswith(f"/sglang/{file}")), None)
    if file is None or sys.gettrace():
        yield
        return

    def on_line(frame: FrameType, event: str, _: object) -> Any:
        if frame.f_code.co_filename != path:
            return None
        reached.add(point(file, frame.f_lineno))
        return on_line

    sys.settrace(on_line)
    try:
        yield
    finally:
        sys.settrace(None)
