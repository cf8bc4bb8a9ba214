"""Random-weight models of real shapes: their speed is real, and their text is not."""

import json
import math
import re
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np

from inferenceos.measure.workloads.documents import document


class Shape(NamedTuple):
    layers: int
    width: int
    heads: int
    kv_heads: int
    feed_forward: int
    experts: int = 0
    vocabulary: int = 151_936


SHAPES = {
    "moe": Shape(48, 2048, 32, 4, 768, experts=128),
    "dense": Shape(40, 5120, 40, 8, 17_408),
    "small": Shape(16, 2048, 16, 8, 8192),
    "toy-moe": Shape(6, 256, 2, 1, 256, experts=16, vocabulary=8192),
    "toy-dense": Shape(6, 256, 2, 1, 2048, vocabulary=8192),
}
_HEAD, _ACTIVE_EXPERTS = 128, 8
_BLOCK, _BLOCK_BYTES, _NIBBLE_SPREAD = 256, 144, 4.61
_SPECIAL = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
# The output's gain makes predictions peaked, and attention's makes them depend on the context, so
# that the quality gate has something to judge. The layers add little, as a trained model's do.
_GAINS = {"output": 6.0, "attn_output": 0.1, "ffn_down": 0.03, "ffn_down_exps": 0.06}
_ATTENTION_SHARPNESS = 2.5


def write_shape(shape: Shape, path: Path) -> Path:
    writer = gguf.GGUFWriter(path, "qwen3moe" if shape.experts else "qwen3")
    _describe(writer, shape)
    tensors = _tensors(shape)
    for name, size in tensors.items():
        if _is_float(name, size):
            writer.add_tensor_info(
                f"{name}.weight", size, np.dtype(np.float32), 4 * math.prod(size)
            )
        else:
            packed = (*size[:-1], size[-1] // _BLOCK * _BLOCK_BYTES)
            kind = gguf.GGMLQuantizationType.Q4_K
            writer.add_tensor_info(
                f"{name}.weight", packed, np.dtype(np.uint8), math.prod(packed), kind
            )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    rng = np.random.default_rng(0)
    most = max(math.prod(size) for size in tensors.values()) // _BLOCK
    pool = rng.integers(0, 256, (most + 99_991, _BLOCK_BYTES), np.uint8)
    pool[:, 4:16] = [1] * 8 + [0x11] * 4  # Every sub-block's scale and minimum is 1.
    for name, size in tensors.items():
        writer.write_tensor_data(_values(name, size, pool[rng.integers(99_991) :], rng))
    writer.close()
    return path


def _is_float(name, size):
    return len(size) == 1 or name.endswith("gate_inp")


def _values(name, size, pool, rng):
    role = name.split(".")[-1]
    if len(size) == 1:
        return np.full(size, _ATTENTION_SHARPNESS if role == "attn_q_norm" else 1, np.float32)
    spread = 1.0 if role == "token_embd" else _GAINS.get(role, 1.0) / math.sqrt(size[-1])
    if _is_float(name, size):
        return rng.normal(0, spread, size).astype(np.float32)
    blocks = pool[: math.prod(size) // _BLOCK]
    step = spread / _NIBBLE_SPREAD
    blocks[:, :4] = np.array([step, 7.5 * step], np.float16).view(np.uint8)
    if role == "output":  # It never ends an answer, nor writes part of a character.
        blocks[: len(_SPECIAL) * size[-1] // _BLOCK, :4] = 0
    return blocks


def _tensors(shape):
    width, inner, queries = shape.width, shape.feed_forward, shape.heads * _HEAD
    stack, suffix = ((shape.experts,), "_exps") if shape.experts else ((), "")
    layer = {
        "attn_norm": (width,),
        "attn_q": (queries, width),
        "attn_k": (shape.kv_heads * _HEAD, width),
        "attn_v": (shape.kv_heads * _HEAD, width),
        "attn_output": (width, queries),
        "attn_q_norm": (_HEAD,),
        "attn_k_norm": (_HEAD,),
        "ffn_norm": (width,),
        f"ffn_gate{suffix}": (*stack, inner, width),
        f"ffn_up{suffix}": (*stack, inner, width),
        f"ffn_down{suffix}": (*stack, width, inner),
        **({"ffn_gate_inp": (shape.experts, width)} if shape.experts else {}),
    }
    table = (shape.vocabulary, width)
    layers = {f"blk.{n}.{name}": size for n in range(shape.layers) for name, size in layer.items()}
    return {"token_embd": table, "output": table, "output_norm": (width,), **layers}


def _describe(writer, shape):
    writer.add_block_count(shape.layers)
    writer.add_context_length(32_768)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.feed_forward)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(_HEAD)
    writer.add_value_length(_HEAD)
    writer.add_rope_freq_base(1e6)
    writer.add_layer_norm_rms_eps(1e-6)
    if shape.experts:
        writer.add_expert_count(shape.experts)
        writer.add_expert_used_count(_ACTIVE_EXPERTS)
        writer.add_expert_feed_forward_length(shape.feed_forward)
    # One token for each word of our documents. The tokenizer reaches a word through its prefixes.
    words = sorted(set(document("vocabulary", 200_000).split()))
    pieces = list(dict.fromkeys(f"▁{word[:end]}" for word in words for end in range(len(word) + 1)))
    spare = shape.vocabulary - len(_SPECIAL) - len(pieces)
    writer.add_tokenizer_model("llama")
    writer.add_token_list([*_SPECIAL, *pieces, *(f"▁x{number}" for number in range(spare))])
    writer.add_token_types([2, 3, 3] + [6] * 256 + [1] * (len(pieces) + spare))
    writer.add_chat_template("{% for message in messages %}{{ message.content }}{% endfor %}")


def write_requests(path: Path, prompt_tokens: int, tokens: int, count: int = 30) -> Path:
    """In these models' tokenizer each word is a token, and one more starts the text."""
    texts = (document(f"request {number}", 8 * prompt_tokens) for number in range(count))
    prompts = (" ".join(re.findall(r"\S+", text)[: prompt_tokens - 1]) for text in texts)
    options = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    rows = ({"prompt": prompt, **options} for prompt in prompts)
    path.write_text("\n".join(map(json.dumps, rows)))
    return path
