"""Stand-ins for the kernels that speculation launches, for one chain of drafts."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from unittest.mock import patch

import torch
from sglang.kernels.ops.mamba import mamba_state_scatter_triton as states
from sglang.kernels.ops.speculative import cache_locs, eagle, spec_tree
from sglang.srt.managers import overlap_utils
from sglang.srt.mem_cache import allocation
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from radixspec.differential.adapter.theirs import Params, Result, Tensor


def _chain(
    parents: Tensor, chosen: Tensor, lengths: Tensor, mask: Tensor, positions: Tensor, *links: Params
) -> None:  # fmt: skip
    own, following = links[:2]
    steps = torch.arange(own.shape[1])
    positions.copy_((lengths[:, None] + steps).flatten())
    own.copy_(torch.arange(own.numel()).view_as(own))
    following[:, :-1] = steps[1:]


def _verify(
    predicts: Tensor, accept_index: Tensor, accept_token_num: Tensor, candidates: Tensor, **others: Tensor
) -> None:  # fmt: skip
    right, own = others["target_predict"], others["retrive_index"]
    accept_token_num.copy_((candidates[:, 1:] == right[:, :-1]).cumprod(1).sum(1))
    is_kept = torch.arange(own.shape[1]) <= accept_token_num[:, None]
    accept_index.copy_(torch.where(is_kept, own, -1))
    predicts[own[is_kept]] = right[is_kept].to(predicts.dtype)


def _slots_between(rows: Tensor, table: Tensor, starts: Tensor, ends: Tensor, out: Tensor, width: int) -> None:
    spans = zip(rows.tolist(), starts.tolist(), ends.tolist(), strict=True)
    slots = torch.cat([table[row, start:end] for row, start, end in spans])
    out[: len(slots)] = slots


def _slots_of_drafts(rows: Tensor, table: Tensor, starts: Tensor, out: Tensor, width: int, *counts: int) -> None:
    _slots_between(rows, table, starts, starts + counts[0] * counts[1], out, width)


def _fill_rows(rows: Tensor, table: Tensor, starts: Tensor, ends: Tensor, slots: Tensor, width: int) -> None:
    spans = zip(rows.tolist(), starts.tolist(), ends.tolist(), (ends - starts).cumsum(0).tolist(), strict=True)
    for row, start, end, taken in spans:
        table[row, start:end] = slots[taken - (end - start) : taken]


def _rows_of_each(rows: Tensor, *buffers: Tensor) -> tuple[Tensor, ...]:
    return tuple(None if buffer is None else buffer[rows] for buffer in buffers)


def _last_accepted(tokens: Tensor, counts: Tensor, out: Tensor, stride: int) -> None:
    out.copy_(tokens.view(-1, stride)[torch.arange(len(counts)), counts - 1])


def _commit(target: Tensor, source: Tensor, slots: Tensor, steps: Tensor, rows: Tensor = None) -> None:
    rows = torch.arange(len(steps)) if rows is None else rows
    has_one = (steps >= 0) & (slots >= 0)
    target[:, slots[has_one]] = source[:, rows[has_one], steps[has_one]]


_interpreted = cache(InterpretedFunction)


def _interpret(kernel: JITFunction, *args: Params, **kwargs: Params) -> Result:
    return _interpreted(kernel.fn).run(*args, **kwargs)


def _interpret_within(kernel: JITFunction, *args: Params, **kwargs: Params) -> Result:
    return _interpreted(kernel.fn)(*args, **kwargs)


_KERNELS: dict[object, dict[str, object]] = {
    spec_tree: {"_is_cpu": True, "sgl_build_tree_kernel_efficient_cpu": _chain, "sgl_verify_tree_greedy_cpu": _verify},
    cache_locs: {
        "_is_cpu": True,
        "assign_extend_cache_locs_cpu": _slots_between,
        "assign_draft_cache_locs_contiguous_cpu": _slots_of_drafts,
    },
    eagle: {"_is_cpu": True, "fill_bonus_tokens_cpu": _last_accepted},
    allocation: {"_is_cpu": True, "assign_req_to_token_pool_cpu": _fill_rows},
    overlap_utils: {"gather_spec_extras": _rows_of_each},
    states: {
        "_conv_multi_eligible": lambda pairs: False,
        "fused_mamba_state_scatter_with_mask": _commit,
        "fused_conv_window_scatter_with_mask": _commit,
    },
}


@contextmanager
def installed() -> Iterator[None]:
    """SGLang's CPU branches are taken. Any other Triton kernel runs in Triton's interpreter, which is far slower."""
    with ExitStack() as undo:
        for module, kernels in _KERNELS.items():
            undo.enter_context(patch.dict(vars(module), kernels))
        undo.enter_context(patch.multiple(JITFunction, run=_interpret, __call__=_interpret_within))
        yield
