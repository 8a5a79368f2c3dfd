"""The model that a served case loads: a real architecture's name, on which launch rules depend, and tiny layers."""

from __future__ import annotations

from collections.abc import Callable

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.layers.radix_attention import RadixAttention

from radixspec.differential.adapter.stack import Layers
from radixspec.differential.adapter.theirs import Batch, Params, Tensor
from radixspec.differential.formats.launch import Model
from radixspec.models.serving.scheduling import END_OF_TEXT, VOCABULARY
from radixspec.models.state import FULL, MAMBA, SWA

HEAD_SIZE = 4  # one stamp, in bfloat16
CONTEXT_LENGTH = 1 << 14


def layers_of(model: Model) -> Layers:
    """HiCache takes SWA with Mamba only as one model has them: attention and a state in every layer."""
    if model.window:
        return {FULL: [0, 2], SWA: [1, 3]} | ({MAMBA: [0, 1, 2, 3]} if model.mamba_chunk_size else {})
    return {FULL: [1, 3], MAMBA: [0, 2]} if model.mamba_chunk_size else {FULL: [0, 1]}


def name_of(model: Model) -> str:
    return "Qwen3NextForCausalLM" if model.mamba_chunk_size else "LlamaForCausalLM"


def config_of(model: Model) -> dict[str, object]:
    layers = layers_of(model)
    count = 1 + max(map(max, layers.values()))
    config: dict[str, object] = {
        "architectures": [name_of(model)], "model_type": "llama", "torch_dtype": "bfloat16", "num_hidden_layers": count,
        "vocab_size": VOCABULARY, "eos_token_id": END_OF_TEXT, "max_position_embeddings": CONTEXT_LENGTH,
        "hidden_size": HEAD_SIZE * model.heads, "intermediate_size": HEAD_SIZE, "head_dim": HEAD_SIZE,
        "num_attention_heads": model.heads, "num_key_value_heads": model.heads,
    }  # fmt: skip
    if model.window:
        pattern = [int(layer in layers[SWA]) for layer in range(count)]
        config |= {"is_hybrid_swa": True, "hybrid_layer_pattern": pattern, "sliding_window": model.window}
    if model.mamba_chunk_size:
        # These sizes make the convolution's state and the recurrent one a stamp for each head.
        config |= {
            "model_type": "qwen3_next", "mamba_chunk_size": model.mamba_chunk_size,
            "full_attention_interval": count + 1 if model.window else 2, "linear_conv_kernel_dim": 2,
            "linear_key_head_dim": 1, "linear_value_head_dim": 2,
            "linear_num_key_heads": model.heads, "linear_num_value_heads": model.heads,
        }  # fmt: skip
    return config


class StandIn(torch.nn.Module):  # type: ignore[misc]
    """It has no weights. The driver gives it the function that computes each row's next token."""

    compute: Callable[[Tensor, Tensor, Batch], list[int]]

    def __init__(self, config: Params, **_: Params) -> None:
        super().__init__()
        pattern, recurrent = getattr(config, "hybrid_layer_pattern", None), getattr(config, "linear_layer_ids", ())
        windows = {
            layer: config.sliding_window if pattern and pattern[layer] else -1
            for layer in range(config.num_hidden_layers)
            if pattern or layer not in recurrent
        }
        heads = config.num_key_value_heads
        self.attention = torch.nn.ModuleDict(
            {
                str(it): RadixAttention(heads, HEAD_SIZE, 1.0, heads, it, sliding_window_size=windows[it])
                for it in windows
            }
        )

    def forward(self, input_ids: Tensor, positions: Tensor, forward_batch: Batch, **_: Params) -> Params:
        tokens = torch.tensor(self.compute(input_ids, positions, forward_batch), device=input_ids.device)
        return LogitsProcessorOutput(next_token_logits=torch.nn.functional.one_hot(tokens, VOCABULARY).float())
