"""Finds a Granite MoE checkpoint, and puts its weights on a mesh."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import jax
import numpy as np
from huggingface_hub import snapshot_download
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from safetensors import safe_open
from tokenizers import Tokenizer

import moeway

DEFAULT = "ibm-granite/granite-3.1-1b-a400m-instruct"
AXIS = "ep"

#: Each weight of a layer: its name in the checkpoint, and how it is split once it is transposed
#: to `[..., inputs, outputs]`. The experts go to their ranks, and so do the attention heads.
_LAYER = {
    "attention_norm": ("input_layernorm", P()),
    "query": ("self_attn.q_proj", P(None, AXIS)),
    "key": ("self_attn.k_proj", P(None, AXIS)),
    "value": ("self_attn.v_proj", P(None, AXIS)),
    "output": ("self_attn.o_proj", P(AXIS)),
    "experts_norm": ("post_attention_layernorm", P()),
    "router": ("block_sparse_moe.router.layer", P()),
    "up": ("block_sparse_moe.input_linear", P(AXIS)),
    "down": ("block_sparse_moe.output_linear", P(AXIS)),
}


@dataclasses.dataclass(frozen=True)
class Config:
    """The fields of config.json that the model uses."""

    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    num_local_experts: int
    num_experts_per_tok: int
    attention_multiplier: float
    embedding_multiplier: float
    residual_multiplier: float
    logits_scaling: float
    rms_norm_eps: float
    rope_theta: float
    eos_token_id: int


class Checkpoint:
    """A folder, or a name on the Hugging Face Hub, which is downloaded with a progress bar."""

    def __init__(self, name: str) -> None:
        patterns = ["*.json", "*.safetensors"]
        is_local = Path(name).is_dir()
        self.folder = Path(name if is_local else snapshot_download(name, allow_patterns=patterns))
        fields = json.loads((self.folder / "config.json").read_text())
        needed = {"model_type": "granitemoe", "hidden_act": "silu", "tie_word_embeddings": True}
        for key, value in {**needed, "attention_bias": False, "rope_scaling": None}.items():
            if fields.get(key) != value:
                raise ValueError(f"{name} has {key}={fields.get(key)!r}; it must be {value!r}")
        self.config = Config(*(fields[field.name] for field in dataclasses.fields(Config)))
        self.tokenizer = Tokenizer.from_file(str(self.folder / "tokenizer.json")).compile()

    def chat(self, prompt: str) -> list[int]:
        """The tokens of a conversation in which the model is to answer `prompt`."""
        turns = {"system": "You are a helpful AI assistant.", "user": prompt}
        text = "".join(f"{_header(role)}{said}<|end_of_text|>\n" for role, said in turns.items())
        return self.tokenizer.encode(text + _header("assistant")).ids

    def weights(self, mesh: Mesh, experts: str | None = None) -> dict[str, Any]:
        """The weights in float32, but for the experts. Those stay as they are stored, unless
        `experts` is "float32" or a format of `moeway.quantize`."""
        for name in "num_local_experts", "num_key_value_heads":
            if (count := getattr(self.config, name)) % mesh.size:
                raise ValueError(f"{mesh.size} ranks do not divide the model's {name}={count}")
        files = [safe_open(path, "numpy") for path in self.folder.glob("*.safetensors")]
        homes = {key: file for file in files for key in file.keys()}  # noqa: SIM118

        def read(name: str, spec: P) -> jax.Array | moeway.Quantized:
            key = f"model.{name}.weight"
            if key not in homes:
                raise ValueError(f"no .safetensors file in {self.folder} holds {key}")
            array = homes[key].get_tensor(key)
            is_wide = array.ndim < 3 or experts == "float32"
            array = array.astype(np.float32) if is_wide else array
            array = array.swapaxes(-1, -2) if array.ndim > 1 else array
            array = jax.device_put(array, NamedSharding(mesh, spec))
            if experts and not is_wide:
                # The values that one sum runs over share their scales.
                array = moeway.quantize(array, experts, axis=1)
            return jax.block_until_ready(array)

        return {
            "embedding": read("embed_tokens", P(AXIS)),
            "norm": read("norm", P()),
            "layers": [
                {key: read(f"layers.{idx}.{name}", spec) for key, (name, spec) in _LAYER.items()}
                for idx in range(self.config.num_hidden_layers)
            ],
        }


def _header(role: str) -> str:
    return f"<|start_of_role|>{role}<|end_of_role|>"
