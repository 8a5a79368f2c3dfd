"""A case as the text of a unit test. A case's own words enter it only as Python literals."""

import ast
import json
import math
import re
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from radixspec import differential
from radixspec.differential.formats import operations as ops
from radixspec.differential.formats.config import Config

from .story import printable

_ADAPTER = Path(differential.__file__).with_name("adapter")
_KERNELS = {
    "transfer_kv_all_layer_direct_lf_pf": "_all_layers_to_host",
    "transfer_kv_per_layer_direct_pf_lf": "_layer_to_device",
}


def literal(value: Any) -> str:
    if isinstance(value, list | tuple):
        repeated = len(value) > 4 and len(set(value)) == 1
        return f"[{literal(value[0])}] * {len(value)}" if repeated else f"[{', '.join(map(literal, value))}]"
    return json.dumps(value) if isinstance(value, str) and value.isascii() and '"' not in value else repr(value)


def key_arguments(key: ops.Key, *between: str) -> str:
    named = {"extra_key": key.extra_key, "cache_salt": key.salt}
    return ", ".join([literal(key.tokens), *between, *(f"{name}={literal(it)}" for name, it in named.items() if it)])


def component_type(component: str) -> str:
    return f"ComponentType.{component.upper()}"


class Script:
    """Operations as statements. Requests and locks get names of our own."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.requests: dict[str, str] = {}
        self.locks: dict[str, tuple[str, bool]] = {}

    def statements(self, op: ops.Op) -> Iterator[str]:
        match op:
            case ops.Admit():
                for prompt in op.prompts:
                    yield from self._arrival(prompt)
                grid = math.lcm(self.config.page, self.config.state_chunk if self.config.mamba else 1)
                chunk = [f"chunk={math.ceil(op.chunk / grid) * grid}"] if op.chunk else []
                yield f"server.admit({', '.join(self._named([prompt.request for prompt in op.prompts]) + chunk)})"
            case ops.Arrive():
                yield from self._arrival(op.prompt)
                if op.matched:
                    yield f"{self.requests[op.prompt.request]}.init_next_round_input(server.cache)  # not admitted"
            case ops.Decode():
                yield f"server.decode([{', '.join(self._named(op.requests))}], {literal(op.tokens)})"
            case ops.Close():
                yield f"server.cache.release_radix_session({literal(op.session)})"
            case ops.Finish() if op.past_stop and op.request in self.requests:
                name = self.requests[op.request]
                yield "with envs.SGLANG_SWA_EVICTION_INTERVAL.override(1 << 30):  # accepted draft tokens"
                yield f"    server.decode([{name}], {literal(op.past_stop)})"
                yield f"{name}.finished_len = len({name}.output_ids) - {len(op.past_stop)}"
                yield f"server.finish({name})"
            case ops.Finish() | ops.Abort() | ops.Retract():
                yield from (f"server.{op.__struct_config__.tag}({name})" for name in self._named([op.request]))
            case ops.Match():
                yield f"server.match({key_arguments(op.key)})"
            case ops.Lock() | ops.Unlock():
                yield from self._locking(op)
            case ops.Evict():
                amounts = {name: getattr(op, name) for name in self.config.settings().components}
                yield f"server.evict({', '.join(f'{name}={count}' for name, count in amounts.items() if count)})"
            case ops.Release() | ops.Flush() | ops.Drain():
                yield from self._ending(op)
            case ops.Poll() if self.config.unified:
                yield "server.allocator.flush_opportunistic()"
            case _ if self.config.write_policy:
                yield from self._in_lower_tiers(op)

    def _named(self, requests: Sequence[str]) -> list[str]:
        return [self.requests[name] for name in dict.fromkeys(requests) if name in self.requests]

    def _arrival(self, prompt: ops.Prompt) -> Iterator[str]:
        if prompt.request not in self.requests:
            name = self.requests[prompt.request] = f"r{len(self.requests) + 1}"
            options = [f"then={prompt.first_output}"] * (prompt.first_output != 1)
            options += ["finishes=True"] * prompt.ends_at_prefill + [f"priority={prompt.priority}"] * bool(
                prompt.priority
            )
            yield f'{name} = server.arrive("{name}", {key_arguments(prompt.key, *options)})'
            if prompt.session and self.config.sessions:
                yield f"{name}.session_id = {literal(prompt.session)}"
                yield f"{name}.session_generation = server.cache.ensure_session_generation({name}.session_id)"

    def _locking(self, op: ops.Lock | ops.Unlock) -> Iterator[str]:
        if isinstance(op, ops.Lock):
            on_host = op.host and bool(self.config.write_policy)
            name, _ = self.locks[op.holder] = f"lock{len(self.locks) + 1}", on_host
            found = f"server.match({key_arguments(op.key)})"
            skipped = f", ({component_type('mamba')},)" * bool(op.skip_state and self.config.mamba)
            taken = (
                f"inc_host_lock_ref({found}.best_match_node)" if on_host else f"lock({found}.last_device_node{skipped})"
            )
            yield f"{name} = server.cache.{taken}"
        elif op.holder in self.locks:
            name, on_host = self.locks[op.holder]
            if op.window_only and len(self.config.settings().windows) == 1 and not on_host:
                yield f"server.cache.release_swa({name})"
                return
            del self.locks[op.holder]
            host = f"dec_host_lock_ref({name}.node_id, {name}.to_dec_params())"
            yield f"server.cache.{host if on_host else f'unlock({name})'}"

    def _ending(self, op: ops.Op) -> Iterator[str]:
        config = self.config
        if isinstance(op, ops.Drain):
            everything = config.full_pages * config.page
            yield from (f"server.evict({name}={everything})" for name in dict.fromkeys([config.drain_first, "full"]))
            yield from ["server.settle()"] * bool(config.write_policy)
            return
        yield from [f"server.abort({', '.join(self.requests.values())})"] * bool(self.requests)
        for holder in list(self.locks):
            yield from self._locking(ops.Unlock(holder))
        yield from ["server.settle()"] * bool(config.write_policy)
        if isinstance(op, ops.Flush):
            yield from ("server.cache.reset()", "server.rows.clear()", "server.allocator.clear()")

    def _in_lower_tiers(self, op: ops.Op) -> Iterator[str]:
        match op:
            case ops.EvictHost():
                yield f"server.cache.evict_host({op.count}, {component_type(op.component)})"
            case ops.Land() | ops.Poll() | ops.Settle():
                yield f"server.{op.__struct_config__.tag}()"
            case ops.Work() if self.config.storage:
                yield f'server.work("{op.worker}")'
            case ops.Wait() if self.config.storage:
                yield "server.clock.perf_counter = lambda now=server.clock.perf_counter(): now + 10**6"
            case ops.FailStorage() if self.config.storage:
                yield f'server.fail_storage("{"get" if op.access == "read" else "set"}", after={op.after})'
            case ops.LosePage() if self.config.storage:
                yield f"server.lose_page({op.index})"


def _carried(file: str, *names: str) -> str:
    """Definitions of the adapter that import nothing of radixspec, without their annotations' imports."""
    source = (_ADAPTER / file).read_text(encoding="utf-8")
    lines, parts = source.splitlines(), []
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Assign | ast.AnnAssign):
            first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
            if not names or re.sub(r"^(def|class) ", "", lines[node.lineno - 1]).startswith(names):
                parts.append("\n".join(lines[first - 1 : node.end_lineno]))
    return "\n\n\n".join(parts)


def _stand_ins(config: Config) -> str:
    kernels = "".join(f'    "{name}": {function},\n' for name, function in _KERNELS.items())
    parts = [
        _carried("hardware/streams.py"),
        _carried("hardware/standins.py", "_rows", *_KERNELS.values()),
        f"KERNELS = {{\n{kernels}}}",
    ]
    parts += [_carried("directed/transfers.py", "WORKERS")] * config.storage
    text = "\n\n\n".join(parts).replace("streams.current_stream", "current_stream")
    return re.sub(r": (Any|dict\[Worker.*\]|deque\[.*\]|Callable\[\[\], None\])| -> Iterator\[None\]", "", text)


def _launch(config: Config) -> dict[str, dict[str, Any]]:
    flags: dict[str, Any] = {"page_size": config.page}
    switches: dict[str, Any] = {"SGLANG_INVARIANT_CHECK": 2, "SGLANG_RETRACT_DECODE_STEPS": 2}
    options = {
        "is_eagle": config.eagle,
        "enable_session_radix_cache": config.sessions,
        "eviction_policy": config.policy != "lru" and config.policy,
        "enable_kv_cache_events": config.kv_events,
        "enable_mamba_extra_buffer": config.mamba == "extra_buffer",
        "sliding_window_size": config.window,
        "eviction_policy_config": config.policy_config,
    }
    flags |= {"enable_unified_memory": True} if config.unified else {}
    if config.window:
        switches |= config.window_switches
    if config.mamba:
        flags |= config.state_flags
        switches |= {"SGLANG_OPT_MAMBA_SKIP_DECODE_LOCK": True} if config.decode_unlocks_state else {}
    switches |= {"SGLANG_OPT_MAMBA_HOST_ONLY_CHECKPOINT": True} if config.host_only_states else {}
    flags |= config.hicache_flags if config.write_policy else {}
    given = {name: value for name, value in flags.items() if value is not None}
    return {"flags": given, "switches": switches, "cache_options": {name: it for name, it in options.items() if it}}


def render(config: Config, cores: Sequence[str], body: list[str], name: str, about: str, hangs: bool = False) -> str:
    templates = Environment(
        loader=PackageLoader("radixspec"), undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True
    )
    templates.filters["literal"] = literal
    code = re.sub(r"\"(\\.|[^\"\\])*\"|'(\\.|[^'\\])*'", "", "\n".join(body))
    uses = set(re.findall(r"server\.(\w+)", code))
    components = config.settings().components
    plain = "PagedTokenToKVPoolAllocator" if config.page > 1 else "TokenToKVPoolAllocator"
    words = textwrap.fill(printable(about).replace("\\", "\\\\").replace('"', "'"), 100)
    return templates.get_template("test.py.jinja").render(
        **_launch(config),
        c=config,
        cores=cores,
        body=body,
        name=name,
        docstring=f'"""{words}\n"""' if "\n" in words else f'"""{words}"""',
        hangs=hangs,
        uses=uses,
        typed="ComponentType" in code,
        host=bool(config.write_policy),
        storage=config.storage,
        patches=bool(
            config.write_policy or config.ring or config.mamba == "extra_buffer" or (config.unified and config.page > 1)
        ),
        stand_ins=_stand_ins(config),
        tokens=config.full_pages * config.page,
        swa_tokens=config.swa_pages * config.page,
        row_width=config.row_width,
        windows=config.settings().windows,
        layers={component: [at, at + len(components)] for at, component in enumerate(components)},
        layer_kinds=components * 2,
        pool="SWAKVPool" if config.window else f"memory_pool.{'HybridLinear' if config.mamba else 'MHATokenTo'}KVPool",
        allocator="SWATokenToKVPoolAllocator" if config.window else plain,
    )
