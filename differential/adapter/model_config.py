"""A model's configuration, for a cache that is built without a server."""

from __future__ import annotations

import json
import tempfile
from functools import cache
from pathlib import Path
from types import SimpleNamespace

from sglang.srt.configs.model_config import ModelConfig

from .theirs import Result

_PLAIN_MODEL = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_hidden_layers": 2}


@cache
def _plain() -> Result:
    with tempfile.TemporaryDirectory(prefix="radixspec-") as folder:
        Path(folder, "config.json").write_text(json.dumps(_PLAIN_MODEL))
        return ModelConfig(folder)


class Described(SimpleNamespace):
    """What is not given is what SGLang works out for a plain Llama, so a change may read a further field."""

    def _rest(self) -> Result:
        return _plain()

    def __getattr__(self, name: str) -> Result:
        if name.startswith("__") or not hasattr(self._rest(), name):
            raise AttributeError(f"the model's configuration has no `{name}`", name=name, obj=self)
        return getattr(self._rest(), name)


class DescribedText(Described):
    """The like for the configuration that transformers reads."""

    def _rest(self) -> Result:
        return _plain().hf_text_config
