"""SGLang's launch arguments and environment switches, for a configuration."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from sglang.srt.environ import envs
from sglang.srt.runtime_context import SpawnRanks, publish
from sglang.srt.server_args import ServerArgs

from radixspec.differential.adapter import release
from radixspec.differential.adapter.hardware import standins
from radixspec.differential.adapter.theirs import Arguments
from radixspec.differential.formats.config import Config

RETRACT_DECODE_STEPS = 2  # SGLang's 20 would empty a tiny pool at every retraction


@contextmanager
def configured(config: Config, device: str, **flags: Arguments) -> Iterator[Arguments]:
    """Set what SGLang keeps per process, and yield its launch arguments. `flags` are those that no case sets."""
    release.require(config)
    server_args = release.adapted(ServerArgs)(
        model_path="dummy",
        device=device,
        page_size=config.page,
        attention_backend="torch_native" if device == "cpu" else "triton",
        disable_overlap_schedule=True,
        **({"enable_unified_memory": True} if config.unified else {}),
        **config.state_flags,
        **config.hicache_flags | flags,
    )
    standins.set_state_chunk(server_args, max(config.state_chunk, config.page))
    switches = {
        envs.SGLANG_INVARIANT_CHECK: 2,
        **{getattr(envs, name): value for name, value in config.window_switches.items()},
        envs.SGLANG_OPT_MAMBA_SKIP_DECODE_LOCK: config.decode_unlocks_state,
        envs.SGLANG_OPT_MAMBA_HOST_ONLY_CHECKPOINT: config.host_only_states,
        envs.SGLANG_RETRACT_DECODE_STEPS: RETRACT_DECODE_STEPS,
        envs.SGLANG_OPT_SCHEDULER_SHM_SYNC: False,
    }
    with ExitStack() as undo:
        undo.enter_context(standins.installed(device, config.ring, release.timing()))
        if config.unified and device == "cpu":
            undo.enter_context(standins.unified_allocation_kernels())
        if config.linker:
            undo.enter_context(standins.linker_clock())
        for switch, value in switches.items():
            undo.enter_context(switch.override(value))
        release.adapted(publish)(server_args, role="scheduler", ranks=SpawnRanks(world_rank=0))
        yield server_args
