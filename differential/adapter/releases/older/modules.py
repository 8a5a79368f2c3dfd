"""Modules and names that moved, or did not exist yet. They must be in place before the adapter is imported."""

import time
from contextlib import nullcontext
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace

from sglang.srt.environ import envs
from sglang.srt.managers import schedule_batch, schedule_policy
from sglang.srt.mem_cache import common

from radixspec.differential.adapter.theirs import (
    Cache,
    Params,
    Req,
    Result,
)

from .lending import accepted, lend, lend_module

_RING_SWITCH = "sglang.kernels.ops.attention.dsv4.unified_kv_kernels.env_gate"


def release(request: Req, cache: Cache, checkpoint: bool) -> None:
    function = common.release_kv_cache
    function(request, cache, **accepted(function, checkpoint=checkpoint, is_insert=checkpoint))


class Retirer:
    """What these releases' schedulers do when a request ends."""

    def __init__(self, tree_cache: Cache, **_: Params) -> None:
        self.cache = tree_cache

    def release(self, request: Req, checkpoint: bool) -> None:
        release(request, self.cache, checkpoint)

    def abort(self, request: Req) -> None:
        if self.cache.cache_controller is not None:
            self.cache.release_aborted_request(request.cache_request_handle)
        if request.kv.holds_kv or request.kv.holds_mamba:
            self.release(request, checkpoint=False)

    def abort_retracted(self, request: Req, reason: Params) -> None:
        """The batch has released it already."""

    def retract(self, request: Req, evict_for_req_count: int, offload_kv: bool) -> None:
        schedule_batch.release_req(
            req=request,
            remaing_req_count=evict_for_req_count,
            req_to_token_pool=self.cache.req_to_token_pool,
            token_to_kv_pool_allocator=self.cache.token_to_kv_pool_allocator,
            tree_cache=self.cache,
            hisparse_coordinator=None,
        )


def _checkpoint(request: Req, cache: Cache) -> None:
    common.maybe_cache_unfinished_req(request, cache, chunked=len(request.get_fill_ids()) < request.seqlen_at_prefill)


def _unused(*arguments: Params, **options: Params) -> Result:
    return SimpleNamespace(bind_window_retention=_unused, tree_slots=_unused)


def lend_modules() -> None:
    lend_module("managers.req", Req=schedule_batch.Req)
    lend_module("managers.req_types", FINISH_LENGTH=schedule_batch.FINISH_LENGTH)
    admission = {"PrefillAdder": schedule_policy.PrefillAdder, "AddReqResult": schedule_policy.AddReqResult}
    lend_module("managers.scheduler_components.prefill_admission", **admission)
    lend_module("managers.scheduler_components.request_retirer", RequestRetirer=Retirer)
    lend_module("managers.schedule_batch", retract_decode=lambda batch, request_retirer: batch.retract_decode())
    lend_module("mem_cache.common", checkpoint_kv_cache=_checkpoint)
    lend_module("mem_cache.kv")
    lend_module("mem_cache.kv.advance", TrackingAdvance=SimpleNamespace)
    lend_module("mem_cache.kv.decl", STATE_PART="state")
    lend_module("mem_cache.static_kv_storage", StaticPoolShape=_unused, kv_storage_of=_unused)
    lend_module(
        "mem_cache.kv_cache_builder", swa_gates_tree_prefix_match=lambda allocator, _: not allocator.swa_req_ring
    )
    lend_module("runtime_context", SpawnRanks=_unused)
    lend_module("utils.poll_timer", time=time)
    if not find_spec("sglang.srt.layers.attention.dsv4.unified_kv_gate"):
        lend_module("layers.attention.dsv4", unified_kv_gate=import_module(_RING_SWITCH))

    absent = type("AbsentSwitch", (), {"override": nullcontext})
    early_release = getattr(envs, "SGLANG_OPT_SWA_RELEASE_LEAF_LOCK_AFTER_WINDOW", None)
    lend(type(envs), SGLANG_OPT_MAMBA_HOST_ONLY_CHECKPOINT=absent)
    lend(type(envs), SGLANG_OPT_SCHEDULER_SHM_SYNC=absent, SGLANG_OPT_RELEASE_PREFILL_SWA=early_release)
