"""Predicts the size of the KV cache that llama.cpp allocates, from the model's header alone."""

from dataclasses import dataclass

from inferenceos.errors import BadInput
from inferenceos.models.header import TENSOR_TYPES
from inferenceos.models.model import Model

CACHE_TYPES = ("f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl")
CELL_PADDING = 256
DEFAULT_BATCH, DEFAULT_MICRO_BATCH = 2048, 512

_BLOCKS = {name: (block, size) for name, block, size in TENSOR_TYPES.values()}
# In these architectures, one layer in every N has full attention and the rest have a sliding
# window. N is in the engine's code, and not in the model's file.
_WINDOW_PERIODS = {
    "afmoe": 4, "cohere2": 4, "cohere2moe": 4, "exaone-moe": 4, "exaone4": 4, "gemma2": 2,
    "gemma3": 6, "gemma3n": 5, "gpt-oss": 2, "laguna": 4, "llama4": 4, "mellum": 4, "olmo2": 4,
    "plamo3": 8, "smallthinker": 4,
}  # fmt: skip
_FULL_LAYER_FIRST = {"cohere2moe", "laguna", "smallthinker"}
_DEFAULT_WINDOWS = {"gemma2": 4096, "llama4": 8192}
_INTERVAL_HYBRIDS = {"qwen35", "qwen35moe", "qwen3next"}
_ALL_RECURRENT = {"mamba", "mamba2", "rwkv6", "rwkv6qwen2", "rwkv7", "arwkv7"}


@dataclass(frozen=True)
class CacheShape:
    """The engine's settings that size the cache; the defaults are the engine's own."""

    context: int
    key_type: str = "f16"
    value_type: str = "f16"
    slots: int = 4
    unified: bool = True
    micro_batch: int = DEFAULT_MICRO_BATCH
    flash_attention: bool = True
    full_window: bool = False


def cache_bytes(model: Model, shape: CacheShape) -> int:
    return sum(layer_cache_bytes(model, shape))


def layer_cache_bytes(model: Model, shape: CacheShape) -> list[int]:
    """Return the bytes of KV cache plus recurrent state for each layer."""
    state = _state_bytes(model) * shape.slots
    recurrent = recurrent_layers(model)
    main_layers = model.layer_count - model.number("nextn_predict_layers")
    return [
        (attention + state * recurrent[layer]) * (layer < main_layers)
        for layer, attention in enumerate(_attention_bytes(model, shape))
    ]


def kv_heads(model: Model) -> list[int]:
    given = model.raw("attention.head_count_kv") is not None
    return model.per_layer("attention.head_count_kv" if given else "attention.head_count")


def head_sizes(model: Model, windowed: bool = False) -> tuple[int, int]:
    """Return the width of one head's key and value. With MLA, only the compressed key is cached."""
    heads = model.number("attention.head_count")
    plain = model.number("embedding_length") // heads if heads else 0
    key = model.number("attention.key_length", plain)
    value = model.number("attention.value_length", plain)
    if model.number("attention.key_length_mla"):
        return key, 0
    if windowed:
        key = model.number("attention.key_length_swa", key)
        value = model.number("attention.value_length_swa", value)
    return key, value


def window_tokens(model: Model) -> int:
    return model.number("attention.sliding_window", _DEFAULT_WINDOWS.get(model.architecture, 0))


def windowed_layers(model: Model) -> list[bool]:
    key = "attention.sliding_window_pattern"
    # phi3 declares a window that the engine ignores.
    if not window_tokens(model) or model.architecture == "phi3":
        return [False] * model.layer_count
    if isinstance(model.raw(key), list):
        return [bool(flag) for flag in model.per_layer(key)]
    period = model.number(key, _WINDOW_PERIODS.get(model.architecture, 1))
    full = 0 if model.architecture in _FULL_LAYER_FIRST else period - 1
    return [not period or layer % period != full for layer in range(model.layer_count)]


def recurrent_layers(model: Model) -> list[bool]:
    if not _state_bytes(model):
        return [False] * model.layer_count
    if model.architecture in _ALL_RECURRENT or model.architecture == "falcon-h1":
        return [True] * model.layer_count
    if model.raw("attention.recurrent_layers") is not None:
        return [bool(flag) for flag in model.per_layer("attention.recurrent_layers")]
    if model.architecture in _INTERVAL_HYBRIDS:
        interval = model.number("full_attention_interval") or 4
        return [(layer + 1) % interval != 0 for layer in range(model.layer_count)]
    headless = [heads == 0 for heads in kv_heads(model)]
    if model.architecture.startswith("nemotron_h"):
        widths = model.per_layer("feed_forward_length")
        return [no_heads and not width for no_heads, width in zip(headless, widths, strict=True)]
    return headless


def _attention_bytes(model: Model, shape: CacheShape) -> list[int]:
    streams = 1 if shape.unified else shape.slots
    cells = _padded(shape.context)
    in_window = window_tokens(model) * (shape.slots // streams) + shape.micro_batch
    window_cells = cells if shape.full_window else _padded(min(cells, in_window))
    windowed, heads = windowed_layers(model), kv_heads(model)
    sizes = [head_sizes(model, flag) for flag in windowed]
    widest_value = max(count * value for count, (_, value) in zip(heads, sizes, strict=True))
    layers = []
    for layer, cached in enumerate(_cached_layers(model)):
        key, value = sizes[layer]
        value_width = heads[layer] * value if shape.flash_attention else widest_value
        row = heads[layer] * key * _element_bytes(shape.key_type, key)
        row += value_width * _element_bytes(shape.value_type, value)
        layers.append(round(cached * streams * (window_cells if windowed[layer] else cells) * row))
    return layers


def _cached_layers(model: Model) -> list[bool]:
    """Return whether each layer has a KV cache of its own."""
    owners = model.layer_count - model.number("attention.shared_kv_layers")
    if model.architecture == "gemma3n":
        owners = 20
    both_kinds = model.architecture == "falcon-h1"
    return [
        layer < owners and heads > 0 and (both_kinds or not recurrent)
        for layer, (heads, recurrent) in enumerate(
            zip(kv_heads(model), recurrent_layers(model), strict=True)
        )
    ]


def _state_bytes(model: Model) -> int:
    """Return the bytes of one recurrent layer's float32 state for one slot."""
    number, width = model.number, model.number("embedding_length")
    if head := number("wkv.head_size"):
        return 4 * width * (number("token_shift_count", 2) + head)
    if cache := number("shortconv.l_cache"):
        return 4 * width * (cache - 1)
    history = max(number("ssm.conv_kernel") - 1, 0)
    if head := number("kda.head_dim"):
        return 4 * number("attention.head_count") * head * (3 * (history or 3) + head)
    inner, state = number("ssm.inner_size"), number("ssm.state_size")
    return 4 * (history * (inner + 2 * number("ssm.group_count") * state) + state * inner)


def _element_bytes(cache_type: str, head_size: int) -> float:
    if cache_type not in CACHE_TYPES:
        raise BadInput(f"{cache_type!r} is not a cache type. Use one of {', '.join(CACHE_TYPES)}.")
    block, size = _BLOCKS[cache_type]
    if head_size % block:
        raise BadInput(f"A {cache_type} cache needs a head size divisible by {block}: {head_size}.")
    return size / block


def _padded(cells: int) -> int:
    return cells + -cells % CELL_PADDING
