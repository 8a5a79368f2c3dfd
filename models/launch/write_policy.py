"""How HiCache's launch arguments resolve into the ones that a server runs with."""

from typing import NamedTuple

POLICIES = ("write_back", "write_through", "write_through_selective")
MODES = ("unset", "cache", "buffer_only")
ROLES = ("null", "prefill", "decode")
IO_BACKENDS = ("kernel", "direct", "kernel_ascend")
# No rule tells these apart, so each tuple is one class of input.
SPECIAL_HOST_LAYOUTS = ("page_head", "page_first_kv_split", "layer_first_kv_split")
PAGE_ONLY_STORAGE = ("mooncake", "npu_memcache", "kvcr")
ANY_LAYOUT_STORAGE = (
    "file", "fast_file", "sim", "hf3fs", "nixl", "aibrix", "dynamic", "eic", "simm", "mori", "shm", "tensorcast",
    "seaweedfs",
)  # fmt: skip
HOST_LAYOUTS = ("page_first", "layer_first", "page_first_direct", "page_unified", *SPECIAL_HOST_LAYOUTS)
STORAGE_BACKENDS = ("none", *ANY_LAYOUT_STORAGE, *PAGE_ONLY_STORAGE)


class Launch(NamedTuple):
    hicache: bool = True
    policy: str = "write_through"
    mode: str = "unset"
    host_layout: str = "page_first"
    io_backend: str = "kernel"
    storage: str = "none"
    role: str = "null"
    decode_radix: bool = False
    host_receive: bool = False  # a decode server may receive KV into host memory
    optimistic_prefill: bool = False
    integrated_gpu: bool = False  # not a flag: the GPU shares its memory with the host


def has_host_pool(launch: Launch) -> bool:
    """A decode server parks retracted requests on the host even without HiCache."""
    return launch.hicache or launch.role == "decode"


def resolve_mode(launch: Launch) -> str:
    """Where the GPU's memory is the host's, a host tier adds nothing, so it only stages for storage."""
    if launch.mode != "unset":
        return launch.mode
    stages = launch.integrated_gpu and launch.hicache and launch.storage != "none" and launch.role != "decode"
    return "buffer_only" if stages else "cache"


def resolve_policy(policy: str, mode: str) -> str:
    """A staging buffer is no tier to write back to."""
    return "write_through" if mode == "buffer_only" and policy == "write_back" else policy


def storage_takes(launch: Launch, host_layout: str) -> bool:
    return host_layout != "layer_first" or launch.storage not in PAGE_ONLY_STORAGE


def resolve_transfers(launch: Launch) -> tuple[str, str]:
    """The host layout and the IO backend. Each backend has a page-first layout of its own."""
    layout = "layer_first" if launch.host_receive else launch.host_layout
    io_backend = launch.io_backend
    if layout == "page_first_direct" and io_backend == "kernel":
        return layout, "direct"
    if (layout == "page_first" or not storage_takes(launch, layout)) and io_backend != "kernel_ascend":
        return ("page_first_direct" if io_backend == "direct" else "page_first"), io_backend
    return layout, io_backend


def allows_optimistic_prefill(launch: Launch) -> bool:
    if launch.role != "prefill" or not launch.hicache:
        return True
    if launch.storage == "none":
        return launch.policy != "write_through_selective"
    return launch.mode == "buffer_only" and launch.policy == "write_through"


def resolve(launch: Launch) -> Launch:
    """What a server would run with. `refusal` says whether it starts."""
    launch = launch._replace(mode=resolve_mode(launch))
    if has_host_pool(launch):
        layout, io_backend = resolve_transfers(launch)
        policy = resolve_policy(launch.policy, launch.mode)
        launch = launch._replace(policy=policy, host_layout=layout, io_backend=io_backend)
    return launch._replace(optimistic_prefill=launch.optimistic_prefill and allows_optimistic_prefill(launch))


def refusal(resolved: Launch) -> str:
    """Why a resolved launch cannot start; empty if it can."""
    decodes = resolved.role == "decode"
    if resolved.host_receive and not (decodes and resolved.host_layout == "layer_first"):
        return "host receive needs a decode server and the layer_first layout"
    if not has_host_pool(resolved):
        return ""
    if resolved.mode == "buffer_only" and (decodes or resolved.storage == "none"):
        return "buffer_only needs storage, and a server that is not a decode server"
    if resolved.host_layout == "page_unified" and (resolved.storage != "none" or resolved.io_backend != "kernel"):
        return "page_unified needs the kernel backend, and with storage a key scheme of its own"
    if not storage_takes(resolved, resolved.host_layout):
        return "this storage backend does not take the layer_first layout"
    if decodes and resolved.hicache and not resolved.decode_radix:
        return "HiCache on a decode server needs its radix cache"
    return ""
