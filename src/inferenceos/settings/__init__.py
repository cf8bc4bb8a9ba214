"""All settings. Flags override INFERENCEOS_* variables, then .env, then the settings file."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import platformdirs
from pydantic import BeforeValidator, Field, ValidationError, field_validator
from pydantic_settings import (
    BaseSettings,
    InitSettingsSource,
    NoDecode,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
)

from inferenceos.errors import BadInput
from inferenceos.options import (
    HARD_CAP_SECONDS,
    Effort,
    Goal,
    ProfileRequest,
    PromptCacheLimits,
    Repair,
    ReportPolicy,
    ServiceOptions,
    SetupRequest,
    Sources,
    Timeouts,
    TuneOptions,
    ValidityRules,
)
from inferenceos.settings import files
from inferenceos.units import GIB, MIB

Share = Annotated[float, Field(gt=0, le=1)]


def _split_on(separator: str) -> BeforeValidator:
    return BeforeValidator(
        lambda given: given.split(separator) if isinstance(given, str) else given
    )


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix=files.PREFIX,
        env_ignore_empty=True,
        extra="ignore",
        frozen=True,
        coerce_numbers_to_str=True,
    )

    home: Path | None = None
    model: str | None = None
    context: int | None = Field(None, ge=256, le=1 << 24)
    engine: Annotated[tuple[str, ...], NoDecode, _split_on(os.pathsep)] = ()
    draft: str | None = None
    workload: str | None = None
    skip: Annotated[tuple[str, ...], NoDecode, _split_on(",")] = ()
    concurrency: int = Field(1, ge=1, le=64)
    effort: Effort = "balanced"
    time: float | None = Field(None, gt=0, le=HARD_CAP_SECONDS)
    goal: Goal = "speed"
    gpu: int | None = Field(None, ge=0)
    rpc: str | None = Field(None, pattern=r"^\w[\w.-]*:\d{1,5}(,\w[\w.-]*:\d{1,5})*$")
    reserve_vram: int = Field(512, ge=0, le=1 << 20)
    """The GPU memory to leave free, in MiB."""
    port: int = Field(8080, ge=0, le=65535)
    api_key_file: Path | None = None

    catalog: Path | None = None
    memory_percent: int = Field(80, ge=1, le=100)
    url: str | None = None
    reasoning_model: str | None = None
    duration: float | None = Field(None, gt=0, le=366 * 86400)
    approval: Literal["interactive", "accept", "reject"] = "interactive"
    prompt_cache: bool | None = None
    prompt_cache_gib: float = Field(20, gt=0)
    prompt_cache_days: float = Field(14, gt=0)
    prompt_cache_free_gib: float = Field(5, ge=0)
    repair: Annotated[tuple[Repair, ...], NoDecode, _split_on(",")] = ()
    max_body_mib: int = Field(32, ge=1, le=1024)
    hang_timeout_seconds: float = Field(30, gt=0)
    slowdown_seconds: float = Field(20, ge=0)
    approval_seconds: float = Field(120, gt=0)

    log_mib: float = Field(8, gt=0)
    log_backups: int = Field(3, ge=1, le=100)
    retention: bool = True
    max_reports: int = Field(1000, ge=1)
    max_reports_mib: float = Field(512, gt=0)
    free_disk_mib: float = Field(1024, ge=0)
    max_removals: int = Field(500, ge=1)

    release_url: str = "https://api.github.com/repos/ggml-org/llama.cpp/releases"
    load_timeout_seconds: float = Field(600, gt=0)
    stall_timeout_seconds: float = Field(600, gt=0)

    low_clock_ratio: Share = 0.6
    clock_drop: Share = 0.25
    spoiling_samples: int = Field(2, ge=1)
    foreign_load_share: Share = 0.2
    max_retries: int = Field(3, ge=0, le=100)
    require_telemetry: bool = False

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        """Use our own .env reader, since pydantic's trusts every line and expands variables."""
        from_files = files.read_settings_file(cls.model_fields) | files.read_dot_env().values
        return init_settings, env_settings, InitSettingsSource(settings_cls, from_files)

    @field_validator("effort", "goal", "approval", mode="before")
    @classmethod
    def _any_case(cls, word: object) -> str:
        return str(word).strip().lower()

    @field_validator("model", "draft", "reasoning_model", "workload", "engine", mode="before")
    @classmethod
    def _paths_as_text(cls, given: object) -> object:
        if isinstance(given, list | tuple):
            return [str(item) for item in given]
        return str(given) if isinstance(given, Path) else given

    @property
    def timeouts(self) -> Timeouts:
        return Timeouts(self.load_timeout_seconds, self.stall_timeout_seconds)

    def setup_request(self, flags: Sequence[str] = ()) -> SetupRequest:
        return SetupRequest(
            self.model, self.context, self.engine, self.workload, self.gpu, self.rpc, tuple(flags)
        )

    @property
    def sources(self) -> Sources:
        return Sources(self.cache_dir, self.release_url)

    @property
    def tune_options(self) -> TuneOptions:
        from inferenceos.cards import card_named

        return TuneOptions(
            effort=self.effort,
            time_limit_seconds=self.time,
            goal=self.goal,
            concurrency=self.concurrency,
            skipped_cards=frozenset(card_named(name).id for name in self.skip),
            reserve_bytes=self.reserve_vram * MIB,
        )

    @property
    def validity_rules(self) -> ValidityRules:
        return ValidityRules(*(getattr(self, name) for name in ValidityRules._fields))

    @property
    def report_policy(self) -> ReportPolicy:
        return ReportPolicy(
            folder=self.data_dir / "reports",
            removes_old=self.retention,
            max_reports=self.max_reports,
            max_bytes=self.max_reports_mib * MIB,
            free_disk_bytes=self.free_disk_mib * MIB,
            max_removals=self.max_removals,
        )

    @property
    def profile_request(self) -> ProfileRequest:
        return ProfileRequest(self.context, self.gpu or 0, self.memory_percent, self.draft)

    @property
    def service_options(self) -> ServiceOptions:
        return ServiceOptions(
            port=self.port,
            api_key_file=self.api_key_file,
            max_body_bytes=self.max_body_mib * MIB,
            hang_seconds=self.hang_timeout_seconds,
            timeouts=self.timeouts,
            data_dir=self.data_dir,
            cache_dir=self.cache_dir,
            prompt_cache_limits=PromptCacheLimits(
                self.prompt_cache_gib * GIB,
                self.prompt_cache_days,
                self.prompt_cache_free_gib * GIB,
            ),
            repairs=self.repair,
        )

    @property
    def data_dir(self) -> Path:
        return self._folder(platformdirs.user_data_path("inferenceos", appauthor=False))

    @property
    def cache_dir(self) -> Path:
        return self._folder(platformdirs.user_cache_path("inferenceos", appauthor=False), "cache")

    def _folder(self, default: Path, *under_home: str) -> Path:
        return self.home.expanduser().absolute().joinpath(*under_home) if self.home else default


def load_settings(**options: Any) -> Settings:
    """Load the settings, with these options on top. An option that is None is ignored."""
    if unknown := options.keys() - Settings.model_fields.keys():
        raise BadInput(f"There is no option named {', '.join(sorted(unknown))}.")
    try:
        return Settings(**{name: value for name, value in options.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        source = _source_of(str(first["loc"][0]), options)
        raise BadInput(f"{source} is {first['input']!r}. {first['msg']}.") from error


def _source_of(name: str, options: dict[str, Any]) -> str:
    if options.get(name) is not None:
        return f"--{name.replace('_', '-')}"
    variable = files.variable_for(name)
    if any(key.upper() == variable and value for key, value in os.environ.items()):
        return variable
    file = (
        files.DOT_ENV.absolute() if name in files.read_dot_env().values else files.settings_file()
    )
    return f"{variable} in {file}"
