"""A model: one GGUF file, or all the shards of a split one."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from inferenceos.errors import BadInput
from inferenceos.models.header import MAX_LAYERS, LongArray, Tensor, read_header

DEFAULT_CONTEXT = 4096
SHARD_NAME = re.compile(r"(.+)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)
EXPERT_TENSOR = re.compile(r"blk\.\d+\.ffn_\w+_(ch)?exps\b")
_VOCABULARY_SLACK = 128  # How far the engine lets a draft's vocabulary size differ.


@dataclass(frozen=True)
class Model:
    files: tuple[Path, ...]
    metadata: dict[str, Any]
    tensors: list[Tensor]
    manifest: str | None = None
    """The path of its Ollama manifest, if the user named it as an Ollama model."""

    @property
    def is_from_ollama(self) -> bool:
        return self.manifest is not None

    @property
    def path(self) -> Path:
        return self.files[0]

    @property
    def label(self) -> str:
        return label_of(str(self.path), self.manifest)

    @property
    def architecture(self) -> str:
        return str(self.metadata["general.architecture"])

    @property
    def name(self) -> str:
        return str(self.metadata.get("general.name") or self.path.stem)[:120]

    def number(self, key: str, default: int = 0) -> int:
        """Return the metadata value `<architecture>.<key>`, or the largest if layers differ."""
        return max(self._numbers(key, default), default=default)

    def per_layer(self, key: str, default: int = 0) -> list[int]:
        numbers = self._numbers(key, default)
        filler = 0 if isinstance(self.raw(key), list) else numbers[0]
        return (numbers + [filler] * self.layer_count)[: self.layer_count]

    def raw(self, key: str) -> Any:
        return self.metadata.get(f"{self.architecture}.{key}")

    def _numbers(self, key: str, default: int) -> list[int]:
        value = default if self.raw(key) is None else self.raw(key)
        numbers = value if isinstance(value, list) else [value]
        if not all(isinstance(number, int) and 0 <= number < 1 << 32 for number in numbers):
            raise BadInput(f"{self.path} has a damaged header: {key} is not a count. Get it again.")
        return numbers

    @property
    def layer_count(self) -> int:
        return self.number("block_count")

    @property
    def head_layers(self) -> int:
        """The number of multi-token prediction layers. `layer_count` includes them."""
        has_weights = any(".nextn." in tensor.name for tensor in self.tensors)
        return self.number("nextn_predict_layers") if has_weights else 0

    @property
    def context_limit(self) -> int | None:
        return self.number("context_length") or None

    def context_for(self, asked: int | None) -> int:
        return asked or min(DEFAULT_CONTEXT, self.context_limit or DEFAULT_CONTEXT)

    @cached_property
    def weight_bytes(self) -> int:
        return sum(tensor.size_bytes for tensor in self.tensors)

    @cached_property
    def bytes_by_type(self) -> Counter[str]:
        sizes: Counter[str] = Counter()
        for tensor in self.tensors:
            sizes[tensor.type] += tensor.size_bytes
        return sizes

    @property
    def main_type(self) -> str:
        return self.bytes_by_type.most_common(1)[0][0]

    @cached_property
    def output_bytes(self) -> int:
        """The size of the output layer, which is the input table if the embeddings are tied."""
        sizes = {tensor.name: tensor.size_bytes for tensor in self.tensors}
        return sizes.get("output.weight", sizes.get("token_embd.weight", 0))

    @cached_property
    def input_table_bytes(self) -> int:
        return next((t.size_bytes for t in self.tensors if t.name == "token_embd.weight"), 0)

    @property
    def active_expert_share(self) -> float:
        experts = self.number("expert_count")
        return self.number("expert_used_count") / experts if experts else 1.0

    @cached_property
    def bytes_per_token(self) -> int:
        """The bytes read to decode one token, without the input table and inactive experts."""
        share = self.active_expert_share
        return self.output_bytes + sum(
            round(tensor.size_bytes * (share if EXPERT_TENSOR.match(tensor.name) else 1))
            for tensor in self.tensors
            if tensor.name.startswith("blk.")
        )

    @cached_property
    def operations_per_token(self) -> int:
        """The operations to prefill one token: a multiply and an add for each active weight."""
        share = self.active_expert_share
        return 2 * sum(
            round(tensor.elements * (share if EXPERT_TENSOR.match(tensor.name) else 1))
            for tensor in self.tensors
            if tensor.name.startswith("blk.")
        )

    @property
    def vocabulary(self) -> LongArray | None:
        tokens = self.metadata.get("tokenizer.ggml.tokens")
        return tokens if isinstance(tokens, LongArray) else None

    def shares_tokenizer(self, other: "Model") -> bool:
        ours, theirs = self.vocabulary, other.vocabulary
        if ours is None or theirs is None:
            return False
        return (
            ours.digest == theirs.digest and abs(ours.length - theirs.length) <= _VOCABULARY_SLACK
        )


def label_of(path: str, manifest: str | None) -> str:
    """Return the name that the user knows: the file's, or `name:tag` for an Ollama model."""
    return ":".join(Path(manifest).parts[-2:]) if manifest else Path(path).name


def open_model(file: Path | str, manifest: str | None = None) -> Model:
    path = Path(file).expanduser().absolute()
    if path.is_dir():
        inside = sorted(path.glob("*.gguf"))
        advice = f"such as {inside[0]}" if inside else "and this one holds none"
        raise BadInput(f"{path} is a folder. --model takes a GGUF file, {advice}.")
    if not path.is_file():
        raise BadInput(f"There is no model file at {path}. Check the path.")
    header = read_header(path)
    files = _shards(path, header.metadata.get("split.count"))
    headers = [header if file == path else read_header(file) for file in files]
    tensors = [tensor for each in headers for tensor in each.tensors]
    model = Model(files, headers[0].metadata, tensors, manifest)
    _check_usable(model)
    return model


def _shards(path: Path, count: object) -> tuple[Path, ...]:
    if not isinstance(count, int) or count <= 1:
        return (path,)
    name = SHARD_NAME.fullmatch(path.name)
    if not name or int(name[3]) != count:
        raise BadInput(
            f"{path} is one shard of {count}, but was renamed. "
            f"Name the shards NAME-00001-of-{count:05d}.gguf and so on."
        )
    files = tuple(
        path.with_name(f"{name[1]}-{n + 1:05d}-of-{name[3]}{name[4]}") for n in range(count)
    )
    if missing := next((file for file in files if not file.is_file()), None):
        raise BadInput(f"A shard is missing: {missing}. Download all {count} into one folder.")
    return files


def _check_usable(model: Model) -> None:
    metadata = model.metadata
    if metadata.get("general.architecture") == "clip" or metadata.get("general.type") == "mmproj":
        problem = "is a vision projector. Pass the main model, and this file after `-- --mmproj`."
    elif metadata.get("general.type") == "adapter":
        problem = "is a LoRA adapter. Pass the main model, and this file after `-- --lora`."
    elif "general.architecture" not in metadata or not model.tensors or not model.layer_count:
        problem = "holds no language model: it has no architecture, layers or tensors. Pass one."
    elif model.layer_count > MAX_LAYERS:
        problem = (
            f"has a damaged header: it claims {model.layer_count:,} layers. Download it again."
        )
    elif metadata.get("split.tensors.count", len(model.tensors)) != len(model.tensors):
        problem = "has shards that do not belong together. Download them all again."
    else:
        return
    raise BadInput(f"{model.path} {problem}")
