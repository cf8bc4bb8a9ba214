"""Decides whether to offer a setup that is faster overall, but slows generation or one class."""

from inferenceos.setup import Setup, changes_text
from inferenceos.tuning.offers import without_speculation
from inferenceos.tuning.race import Race
from inferenceos.tuning.search_log import SearchLog
from inferenceos.tuning.speculation_trials import SpeculationTrials

_WORTH_A_TRADE_OFF = 1.15  # Such a setup must beat the search's winner by this factor.


def trade_off_finalists(
    race: Race, winner: Setup, speculation: SpeculationTrials | None, search_log: SearchLog
) -> list[Setup]:
    """Return the race's fastest setup with a trade-off, if it clearly beats `winner`.

    If there is no terminal to ask at, it is only mentioned in a note.
    """
    setup = max(race.trade_offs, key=race.trade_offs.__getitem__, default=None)
    if setup is None or (lead := race.trade_offs[setup] / race.gain) < _WORTH_A_TRADE_OFF:
        return []
    speculation_settings = winner.changes_from(without_speculation(winner))
    if speculation and speculation_settings and setup.engine == winner.engine:
        # Speculation may help the setup with the trade-off much less than it helps the winner, so
        # time both with the winner's speculation settings, if there is time.
        setup = speculation.placer.fitted(setup.changed(speculation_settings))
        measured = speculation.measured_lead(setup, winner)
        lead = lead if measured is None else measured
        if lead < _WORTH_A_TRADE_OFF:
            return []
    can_ask = search_log.runner.dialogue.can_ask
    changes = changes_text(setup.changes_from(race.candidates.inputs.start))
    search_log.note(
        f"{changes} looks {lead:.2f} times as fast overall as the search's winner, but slows "
        "generation or a class of requests."
        f"{'' if can_ask else ' Run the tune in a terminal to be asked about it.'}"
    )
    return [setup] if can_ask else []
