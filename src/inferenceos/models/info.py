"""What `model-info` reports."""

from collections import Counter

from inferenceos.models import memory
from inferenceos.models.model import EXPERT_TENSOR, Model
from inferenceos.record import Record


class ModelInfo(Record):
    name: str
    files: tuple[str, ...]
    architecture: str
    parameters: int
    layers: int
    windowed_layers: int
    recurrent_layers: int
    heads: int
    kv_heads: tuple[int, ...]
    key_size: int
    value_size: int
    experts: int
    vocabulary: int | None
    context_limit: int | None
    weight_bytes: int
    bytes_per_token: int
    bytes_by_type: dict[str, int]
    bytes_by_role: dict[str, int]
    context: int
    kv_type: str
    kv_cache_bytes: int
    """The size predicted from the file for the engine's default slots, including recurrent
    state.
    """


def _role(name: str) -> str:
    if not name.startswith("blk."):
        return "embeddings and output"
    if EXPERT_TENSOR.match(name):
        return "experts"
    return "feed-forward" if ".ffn_" in name else "attention and other"


def describe_model(model: Model, context: int | None, kv_type: str) -> ModelInfo:
    shape = memory.CacheShape(model.context_for(context), kv_type, kv_type)
    key_size, value_size = memory.head_sizes(model)
    roles: Counter[str] = Counter()
    for tensor in model.tensors:
        roles[_role(tensor.name)] += tensor.size_bytes
    return ModelInfo(
        name=model.name,
        files=tuple(map(str, model.files)),
        architecture=model.architecture,
        parameters=sum(tensor.elements for tensor in model.tensors),
        layers=model.layer_count,
        windowed_layers=sum(memory.windowed_layers(model)),
        recurrent_layers=sum(memory.recurrent_layers(model)),
        heads=model.number("attention.head_count"),
        kv_heads=tuple(memory.kv_heads(model)),
        key_size=key_size,
        value_size=value_size,
        experts=model.number("expert_count"),
        vocabulary=model.vocabulary.length if model.vocabulary else None,
        context_limit=model.context_limit,
        weight_bytes=model.weight_bytes,
        bytes_per_token=model.bytes_per_token,
        bytes_by_type=dict(model.bytes_by_type.most_common()),
        bytes_by_role=dict(roles.most_common()),
        context=shape.context,
        kv_type=kv_type,
        kv_cache_bytes=memory.cache_bytes(model, shape),
    )
