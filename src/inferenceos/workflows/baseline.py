"""The `baseline` command: it times the current setup, and stores that speed."""

from collections.abc import Sequence
from dataclasses import replace

from inferenceos.dialogue import Dialogue
from inferenceos.engines import Loaded
from inferenceos.measure.plan import longest_turns
from inferenceos.measure.trial import CacheCheck, figures_by_class
from inferenceos.prediction.cost import CURVE_SIZES
from inferenceos.record import Record, Report
from inferenceos.settings import Settings
from inferenceos.setup import Setup
from inferenceos.store import write_report
from inferenceos.store.tune_result import State
from inferenceos.tuning.pilot import first_that_loads, pace_of, pilot_request_seconds
from inferenceos.tuning.policy import policy_for
from inferenceos.tuning.search import search_plan, sized_workload
from inferenceos.tuning.search_log import SearchLog
from inferenceos.workflows.job import open_job
from inferenceos.workflows.saving import baseline_key, state_against_stored_baseline


class Speeds(Record):
    prompt_tokens: float
    generated_tokens: float
    first_token_seconds: float
    reading_tokens_per_second: float
    generation_tokens_per_second: float | None
    request_seconds: float


class BaselineResult(Report):
    model: str
    setup: Setup
    state: State
    """The speed compared with the stored baseline that this one replaces."""
    classes: dict[str, Speeds]
    load_seconds: float | None
    peak_memory_bytes: int | None
    cache_check: CacheCheck
    loaded: Loaded


def baseline(settings: Settings, flags: Sequence[str], dialogue: Dialogue) -> BaselineResult:
    with open_job(settings, flags, dialogue) as job, job.measuring("baseline") as (runner, run):
        pilot = first_that_loads(job.inputs, SearchLog(runner, run))
        policy, pace = (
            policy_for(settings.effort, state_against_stored_baseline(job, run, pilot)),
            pace_of(pilot),
        )
        run.remember(baseline_key(job, pilot.setup), str(pilot_request_seconds(pilot)))
        workload = sized_workload(job.inputs, pace, policy.pass_seconds)
        plan = search_plan(job.inputs, workload, pace, policy.pass_seconds)
        plan = replace(
            plan,
            purpose="observe",
            batch_sizes=CURVE_SIZES,
            must_fit=longest_turns(workload, job.inputs.options.concurrency),
        )
        dialogue.status("Timing the workload's requests", policy.pass_seconds)
        (trial,) = runner.run_together([pilot.setup], plan)
        classes = {
            name: Speeds(
                prompt_tokens=each.prefill_tokens,
                generated_tokens=each.decode_tokens + 1,
                first_token_seconds=each.first_token_seconds,
                reading_tokens_per_second=each.prefill_tokens / each.first_token_seconds,
                generation_tokens_per_second=1 / each.token_seconds if each.token_seconds else None,
                request_seconds=each.seconds,
            )
            for name, each in figures_by_class(trial).items()
        }
        result = BaselineResult(
            model=str(job.inputs.model.path),
            setup=trial.setup,
            state=policy.state,
            classes=classes,
            load_seconds=trial.load_seconds,
            peak_memory_bytes=trial.memory_bytes,
            cache_check=trial.cache_check,
            loaded=trial.loaded,
        )
        result = write_report("baseline", result, settings.report_policy, dialogue)
        run.finish(result)
        return result
