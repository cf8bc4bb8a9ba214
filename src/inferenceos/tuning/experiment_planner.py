"""Sizes the experiments of a confirmation, so that a slow setup does not make them long."""

from dataclasses import dataclass, replace

from inferenceos.measure.experiment import Experiment
from inferenceos.measure.runner import TrialRunner
from inferenceos.measure.trial import Trial
from inferenceos.measure.workloads.workload import Pace, Workload
from inferenceos.setup import Setup
from inferenceos.tuning.inputs import TuneInputs
from inferenceos.tuning.pilot import pace_of
from inferenceos.tuning.search import SearchResult, sized_workload

_CRAWLING_SLOWDOWN = 10


@dataclass(frozen=True)
class ExperimentPlanner:
    inputs: TuneInputs
    runner: TrialRunner
    pass_seconds: float
    """The time allowed for one task of each class. See `Workload.sized`."""
    baseline_pilot: Trial
    search_result: SearchResult

    def against(self, other: Pace) -> Experiment:
        """Plan an experiment between a finalist and a setup that runs at this pace.

        Requests are sized for the slower of the two.
        """
        slower = min(other, self.search_result.pace, key=lambda pace: pace.decode)
        return self._experiment(sized_workload(self.inputs, slower, self.pass_seconds), other)

    def against_baseline(self, setup: Setup) -> Experiment:
        """Plan the experiment between this finalist and the baseline.

        A baseline that is ten times as slow in both prefill and decode loses in every class. If its
        requests also take long, and the finalist fixes its large faults, only the quickest class is
        timed, with no warm-up.
        """
        slow, fast = pace_of(self.baseline_pilot), self.search_result.pace
        whole = self.against(slow)
        slowdown = min(fast.prefill / slow.prefill, fast.decode / slow.decode)
        takes_long = whole.workload.pass_seconds(slow) > self.pass_seconds
        if not (takes_long and slowdown > _CRAWLING_SLOWDOWN and self._includes_the_fixes(setup)):
            return whole
        shortest = sized_workload(self.inputs, slow, 0)
        quickest = min(shortest.classes, key=lambda each: slow.seconds(*each.token_counts()))
        return self._experiment(replace(shortest, classes=(quickest,)), slow, is_partial=True)

    def _includes_the_fixes(self, setup: Setup) -> bool:
        """Return whether the setup fixes the baseline's large faults.

        It may not, if the user accepted only some of the winner's changes.
        """
        before = self.baseline_pilot.setup
        fixes = (self.search_result.pilot_after_fixes or self.baseline_pilot).setup.changes_from(
            before
        )
        return bool(fixes) and fixes.items() <= setup.changes_from(before).items()

    def _experiment(self, workload: Workload, other: Pace, is_partial: bool = False) -> Experiment:
        pilot, options = self.baseline_pilot, self.inputs.options
        first_load = pilot.load_seconds or 0
        warm_up = pilot.seconds - pilot.replies["pilot"][0].seconds - first_load
        # The first load may have had to read the weights from the disk.
        load = min(first_load, self.search_result.load_seconds or first_load)
        return Experiment(
            runner=self.runner,
            workload=workload,
            goal=options.goal,
            pass_seconds=sum(map(workload.pass_seconds, (other, self.search_result.pace))),
            load_seconds=load if is_partial else load + warm_up,
            concurrency=options.concurrency,
            is_partial=is_partial,
        )
