import json
import threading
from pathlib import Path

from support.harness import User, is_gone, measuring_job

from inferenceos import digests
from inferenceos.measure.loads import Loader
from inferenceos.settings import load_settings
from inferenceos.tuning.pilot import PILOT
from inferenceos.workflows.tune import tune


def test_a_kept_engine_serves_untimed_work_but_never_a_second_timed_trial(standin):
    with measuring_job(**standin()) as (job, runner), runner.loader.keeping():
        runner.try_trial(job.start, PILOT)
        with runner.load(job.start) as kept:
            assert runner.loads == 1
        runner.try_trial(job.start, PILOT)
        assert runner.loads == 2
        assert is_gone(kept.process)


def test_a_kept_engine_is_stopped_before_another_starts_and_at_the_end(standin):
    with measuring_job(**standin()) as (job, runner):
        with runner.loader.keeping():
            with runner.load(job.start) as first:
                pass
            assert not is_gone(first.process)
            with runner.load(job.start.changed({"threads": 1})) as second:
                assert is_gone(first.process)
        assert is_gone(second.process)


def test_the_gate_and_the_memory_check_use_the_loads_of_the_first_block(standin):
    options = standin({"token_ms": 1.5}, {"when": "--flash-attn off", "token_ms": 0.5})
    skip = ("threads", "prompt_threads", "micro_batch", "kv_type")
    result = tune(load_settings(**options, skip=skip), [], User(), yes=True)
    blocks = len(result.verdicts[-1].comparison.ratios)
    assert result.saved
    assert result.loads == result.accounts.trials + 2 * blocks
    log = Path(options["engine"][0]).with_suffix(".requests").read_text().splitlines()
    assert len({json.loads(line)[0] for line in log}) == result.loads


def test_new_weights_are_hashed_while_the_first_engine_loads(standin, tiny, monkeypatch):
    loaded, overlapped = threading.Event(), []
    real_digest, real_preload = digests._file_digest, Loader.preload

    def digest(path, cache):
        if path == tiny and not overlapped:
            overlapped.append(loaded.wait(60))
        return real_digest(path, cache)

    def preload(*arguments):
        real_preload(*arguments)
        loaded.set()

    monkeypatch.setattr(digests, "_file_digest", digest)
    monkeypatch.setattr(Loader, "preload", preload)
    options = standin()
    result = tune(load_settings(**options, time=0.01), [], User())
    assert (overlapped, result.loads) == ([True], 1)
