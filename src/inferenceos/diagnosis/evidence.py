"""The evidence that rules examine. It is plain data, so a diagnosis can be replayed."""

from collections.abc import Sequence
from statistics import median
from typing import Self

from pydantic import Field

from inferenceos.engines import Loaded, Reply
from inferenceos.machine import Gpu, Machine
from inferenceos.machine.usage import Usage
from inferenceos.models import Model
from inferenceos.models.memory import recurrent_layers, windowed_layers
from inferenceos.record import Record
from inferenceos.setup import Value

SIGNIFICANT_COST = 1.15
"""A smaller cost is within the noise of one short run."""
LARGE_GAP = 2.0
"""If no rule matches, a smaller gap counts as normal variation among healthy setups."""
# A healthy setup reaches these fractions of the decode and prefill ceilings (docs/diagnosis.md).
_USUAL_GENERATING, _USUAL_READING = 0.7, 0.3
# The time to launch one layer's kernels, however small it is. Measured with a 135M model on an
# H100.
_GPU_LAYER_SECONDS = 45e-6
# Shorter answers and prompts give no reliable decode or prefill speed.
_LEAST_TOKENS, _LEAST_PROMPT = 4, 96
_IDLE_GPU = 0.02


class ModelFacts(Record):
    name: str
    layers: int
    weight_bytes: int
    bytes_per_token: int
    operations_per_token: int
    input_table_bytes: int = 0
    expert_share: float = 1.0
    windowed: bool = False
    recurrent: bool = False

    @classmethod
    def of(cls, model: Model) -> Self:
        return cls(
            name=model.name,
            layers=model.layer_count,
            weight_bytes=model.weight_bytes,
            bytes_per_token=model.bytes_per_token,
            operations_per_token=model.operations_per_token,
            input_table_bytes=model.input_table_bytes,
            expert_share=model.active_expert_share,
            windowed=any(windowed_layers(model)),
            recurrent=any(recurrent_layers(model)),
        )


class Speeds(Record):
    """Decode (`generating`) and prefill (`reading`) speeds, in tokens per second."""

    generating: float | None = None
    reading: float | None = None


def speeds_of(replies: Sequence[Reply]) -> Speeds:
    """Return the median decode speed, and the prefill speed of the longest uncached prompt.

    A short prompt would mostly measure the fixed cost of a request.
    """
    times = [r.token_seconds for r in replies if r.token_seconds and r.tokens >= _LEAST_TOKENS]
    longest = max(replies, key=lambda r: r.prompt_tokens - r.cached_tokens, default=None)
    read = longest.prompt_tokens - longest.cached_tokens if longest else 0
    return Speeds(
        generating=1 / median(times) if times else None,
        reading=read / longest.first_token_seconds if longest and read >= _LEAST_PROMPT else None,
    )


class Reuse(Record):
    """How well the prompt cache served a request that repeats much of the previous one."""

    users_own: bool
    shared: float
    """The fraction of its text that the previous request also had."""
    prefix: float
    """The fraction before the first difference, which is all that a prompt cache can reuse."""
    prompt_tokens: int
    answer_tokens: int
    reread_tokens: int | None = None
    """The tokens that were prefilled, or None if the request was not sent."""


class Evidence(Record):
    staged: bool = False
    """Whether this evidence was made up for a check, and not observed."""
    machine: Machine | None = None
    model: ModelFacts | None = None
    settings: dict[str, Value] = Field(default_factory=dict)
    loaded: Loaded = Field(default_factory=Loaded)
    missing_cpu_features: tuple[str, ...] = ()
    better_engine: str | None = None
    """An installed build that has the missing CPU features, or that detects the GPU."""
    engine_sees_gpu: bool | None = None
    can_reload: bool = False
    """Whether InferenceOS started the engine, and so can reload it for a control run."""
    bandwidth: float | None = None
    arithmetic: float | None = None
    speeds: Speeds = Field(default_factory=Speeds)
    short_speeds: Speeds | None = None
    """The speeds on short prompts. It is set only if `speeds` comes from long prompts."""
    depth: int | None = None
    """The median length of those long prompts, in tokens."""
    timed_out: bool = False
    """Whether no answer was timed before the deadline, so the speed is only an upper bound."""
    earlier_generating: float | None = None
    """This setup's earlier decode speed. If set, the gap is taken from it and not the ceiling."""
    replies: tuple[Reply, ...] = ()
    reuse: tuple[Reuse, ...] = ()
    usage: Usage = Field(default_factory=Usage)
    controls: dict[str, float] = Field(default_factory=dict)
    """For each finding id, the gain that a control run measured with that cause removed."""
    spoiled: str | None = None

    @property
    def plain_speeds(self) -> Speeds:
        """The short-prompt speeds, which suit the ceiling because it ignores attention's cost."""
        return self.short_speeds or self.speeds

    @property
    def gpus(self) -> list[Gpu]:
        return [gpu for gpu in self.machine.gpus if not gpu.emulated] if self.machine else []

    @property
    def gpu_bandwidth(self) -> float | None:
        return min(filter(None, (gpu.bytes_per_second for gpu in self.gpus)), default=None)

    @property
    def host_share(self) -> float | None:
        """The fraction of the weights on the host. It omits the input table, a mere lookup."""
        if not self.loaded.buffers:
            idle = self.usage.gpu_busy is not None and self.usage.gpu_busy < _IDLE_GPU
            gpu_disabled = (
                self.settings.get("gpu_layers") == 0 or self.settings.get("device") == "none"
            )
            no_gpu = (self.machine and not self.gpus) or self.engine_sees_gpu is False
            return 1.0 if idle or gpu_disabled or no_gpu else None
        on_device = self.loaded.size_of("weights", on_host=False)
        table = self.model.input_table_bytes * 1.05 if self.model else 0
        on_host = max(0.0, self.loaded.size_of("weights", on_host=True) - table)
        return on_host / (on_host + on_device) if on_device else 1.0

    @property
    def on_cpu(self) -> bool:
        """Whether the CPU is known to compute some of the model."""
        return bool(self.host_share)

    @property
    def gpu_free_bytes(self) -> int | None:
        """Free GPU memory as the driver reports it, or else estimated from the engine's buffers."""
        if self.usage.gpu_free_bytes is not None or not self.loaded.devices:
            return self.usage.gpu_free_bytes
        return sum(device.free_bytes for device in self.loaded.devices) - self.loaded.device_bytes

    @property
    def host_bytes(self) -> float:
        """The bytes that a token reads from host memory.

        Experts are the first weights to stay on the host, and a token reads only a few of them.
        """
        model, share = self.model, self.host_share or 0
        if not model or share == 1:
            return model.bytes_per_token if model else 0
        return min(model.bytes_per_token, share * model.weight_bytes * model.expert_share)

    @property
    def launch_seconds(self) -> float:
        return _GPU_LAYER_SECONDS * (self.model.layers if self.model else 0)

    @property
    def ceiling(self) -> Speeds:
        """The highest speeds possible with the current weight placement and no speculation."""
        model, share = self.model, self.host_share
        if not model or share is None:
            return Speeds()
        on_host = self.host_bytes
        parts = [(on_host, self.bandwidth), (model.bytes_per_token - on_host, self.gpu_bandwidth)]
        seconds = sum(size / rate for size, rate in parts if rate)
        seconds += (share < 1) * self.launch_seconds
        return Speeds(
            generating=1 / seconds if all(rate or not size for size, rate in parts) else None,
            reading=self.arithmetic / model.operations_per_token
            if self.arithmetic and share == 1
            else None,
        )

    @property
    def gap(self) -> float | None:
        """How many times faster a healthy setup would be, at the worse of decode and prefill."""
        speeds, ceiling = self.plain_speeds, self.ceiling
        if self.earlier_generating and speeds.generating:
            return self.earlier_generating / speeds.generating
        pairs = (
            (_USUAL_GENERATING, ceiling.generating, speeds.generating),
            (_USUAL_READING, ceiling.reading, speeds.reading),
        )
        return max(
            (share * limit / speed for share, limit, speed in pairs if limit and speed),
            default=None,
        )
