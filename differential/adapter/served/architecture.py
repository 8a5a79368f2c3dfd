"""The model that a served case loads: a real architecture's name, on which launch rules depend, and tiny layers."""

from __future__ import annotations

from collections.abc import Callable
from itertools import accumulate

import torch
from sglang.srt.distributed.parallel_state import get_pp_group
from sglang.srt.distributed.utils import get_pp_indices
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.model_executor.forward_batch_info import PPProxyTensors

from radixspec.differential.adapter.stack import Layers
from radixspec.differential.adapter.theirs import Batch, Params, Tensor
from radixspec.differential.formats.launch import Launch, Model
from radixspec.models.serving.scheduling import END_OF_TEXT, VOCABULARY
from radixspec.models.state import FULL, MAMBA, SWA

HEAD_SIZE = 4  # one stamp, in bfloat16
CONTEXT_LENGTH = 1 << 14
NAMES = (
    "LlamaForCausalLM", "Qwen3NextForCausalLM", "Qwen4ExpForConditionalGeneration", "KimiLinearForCausalLM",
    "DeepseekV3ForCausalLM", "DeepseekV32ForCausalLM", "DeepseekV3ForCausalLMNextN",
)  # fmt: skip
Described = dict[str, object]


def partition_of(launch: Launch) -> list[int]:
    """How many layers each stage has. The last has the most, so that one stage's count does not do for another."""
    stages = launch.flags.pp_size or 1
    has_kinds = launch.model.window or launch.model.mamba_chunk_size
    return [2] * (stages - 1) + [4 if has_kinds or stages > 1 else 2]


def layers_of(launch: Launch, stage: int | None = None) -> Layers:
    """HiCache takes SWA with Mamba only as one model has them: attention and a state in every layer."""
    model, edges = launch.model, list(accumulate(partition_of(launch), initial=0))
    own = list(range(edges[-1]) if stage is None else range(edges[stage], edges[stage + 1]))
    if model.window:
        return {FULL: own[::2], SWA: own[1::2]} | ({MAMBA: own} if model.mamba_chunk_size else {})
    return {FULL: own[1::2], MAMBA: own[::2]} if model.mamba_chunk_size else {FULL: own}


def _attention(model: Model, ranks: int, layers: int) -> Described:
    heads = model.heads * ranks
    config: Described = {
        "architectures": ["LlamaForCausalLM"], "model_type": "llama", "torch_dtype": "bfloat16",
        "num_hidden_layers": layers, "vocab_size": VOCABULARY, "eos_token_id": END_OF_TEXT,
        "max_position_embeddings": CONTEXT_LENGTH, "hidden_size": HEAD_SIZE * heads, "intermediate_size": HEAD_SIZE,
        "head_dim": HEAD_SIZE, "num_attention_heads": heads, "num_key_value_heads": heads,
    }  # fmt: skip
    if model.attention != "mha":
        halves = ("kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim")
        config |= dict.fromkeys(halves, HEAD_SIZE // 2 * model.heads)
        config |= {"architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3"}
    if model.attention == "dsa":
        config |= {"architectures": ["DeepseekV32ForCausalLM"], "index_topk": 8}
        config |= {"index_head_dim": 128, "index_n_heads": 1}
    return config


def draft_config_of(launch: Launch) -> Described:
    config = _attention(launch.model, launch.flags.tp_size or 1, 1)
    return config | ({"num_nextn_predict_layers": 1} if launch.model.mtp else {})


def config_of(launch: Launch) -> Described:
    model, layers, count = launch.model, layers_of(launch), sum(partition_of(launch))
    heads = model.heads * (launch.flags.tp_size or 1)
    config = _attention(model, launch.flags.tp_size or 1, count)
    if model.window:
        pattern = [int(layer in layers[SWA]) for layer in range(count)]
        config |= {"is_hybrid_swa": True, "hybrid_layer_pattern": pattern, "sliding_window": model.window}
    if not model.mamba_chunk_size:
        return config
    # In each family these sizes make the convolution's state as large as the recurrent one.
    config["mamba_chunk_size"] = model.mamba_chunk_size
    if model.attention == "mla":
        linear = {"num_heads": 2 * heads, "head_dim": 3, "short_conv_kernel_size": 3}
        numbers = {"kda_layers": layers[MAMBA], "full_attn_layers": layers[FULL]}
        linear_config = linear | {name: [layer + 1 for layer in own] for name, own in numbers.items()}
        names = {"architectures": ["KimiLinearForCausalLM"], "model_type": "kimi_linear"}
        return config | names | {"linear_attn_config": linear_config}
    config |= {
        "architectures": ["Qwen3NextForCausalLM"], "model_type": "qwen3_next",
        "full_attention_interval": count + 1 if model.window else 2, "linear_conv_kernel_dim": 2,
        "linear_key_head_dim": 1, "linear_value_head_dim": 2,
        "linear_num_key_heads": heads, "linear_num_value_heads": heads,
    }  # fmt: skip
    if not model.side_states:
        return config
    config |= {
        "model_type": "qwen4_exp_text", "ple_layer_ids": [1], "ngram_size": 2, "ple_conv_kernel_size": 2,
        "hc_count": 2, "heads_per_ngram": 1,
    }  # fmt: skip
    outer = {"architectures": ["Qwen4ExpForConditionalGeneration"], "model_type": "qwen4_exp", "text_config": config}
    return outer | {"mamba_chunk_size": model.mamba_chunk_size}


class StandIn(torch.nn.Module):  # type: ignore[misc]
    """It has no weights. The driver gives it the function that computes the next tokens."""

    seconds = 0.0  # that a GPU would have spent on start-up's forwards, which a pipeline measures

    def __init__(self, config: Params, **_: Params) -> None:
        super().__init__()
        config, stages = config.get_text_config(), get_pp_group()
        self.compute: Callable[[Tensor, Tensor, Batch], list[int]] = _take_time
        self.is_last, self.width = stages.is_last_rank, config.hidden_size
        self.start_layer, self.end_layer = get_pp_indices(
            config.num_hidden_layers, stages.rank_in_group, stages.world_size
        )
        pattern, recurrent = getattr(config, "hybrid_layer_pattern", None), getattr(config, "linear_layer_ids", ())
        windows = {
            layer: config.sliding_window if pattern and pattern[layer] else -1
            for layer in range(self.start_layer, self.end_layer)
            if pattern or layer not in recurrent
        }
        heads = config.num_key_value_heads
        self.attention = torch.nn.ModuleDict(
            {
                str(it): RadixAttention(heads, HEAD_SIZE, 1.0, heads, it, sliding_window_size=windows[it])
                for it in windows
            }
        )

    def get_embed_and_head(self) -> tuple[Tensor, Tensor]:
        return torch.zeros(1), torch.zeros(1)

    def set_embed_and_head(self, embed: Tensor, head: Tensor) -> None:
        pass

    def forward(
        self, input_ids: Tensor, positions: Tensor, forward_batch: Batch, pp_proxy_tensors: Params = None, **_: Params
    ) -> Params:
        tokens = torch.tensor(self.compute(input_ids, positions, forward_batch), device=input_ids.device)
        if not self.is_last:
            return PPProxyTensors({"hidden_states": self._hidden(len(input_ids))})
        output = LogitsProcessorOutput(next_token_logits=torch.nn.functional.one_hot(tokens, VOCABULARY).float())
        if (wanted := forward_batch.capture_hidden_mode) and wanted.need_capture():
            output.hidden_states = self._hidden(len(input_ids if wanted.is_full() else tokens))
        return output

    def _hidden(self, rows: int) -> Tensor:
        return torch.zeros(rows, self.width, dtype=torch.bfloat16)


def _take_time(input_ids: Tensor, positions: Tensor, batch: Batch) -> list[int]:
    StandIn.seconds += len(input_ids) * (len(input_ids) + 8) / (1 << 16)
    return [0] * int(batch.batch_size)
