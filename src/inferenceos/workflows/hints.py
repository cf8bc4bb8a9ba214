"""Gathers what earlier diagnoses and reviewed profiles suggest that a search should try first."""

from inferenceos.catalog.format import PACKAGED
from inferenceos.resolve.reviewed import fitting_profile_setup
from inferenceos.store import parsed
from inferenceos.tuning.search_hints import SearchHints, with_users_choices
from inferenceos.workflows.diagnose.diagnose import Diagnosis
from inferenceos.workflows.job import Job


def diagnosed_cards(job: Job) -> frozenset[str]:
    """Return the cards that the last diagnosis of the job's starting setup recommended."""
    stored = job.store.latest_result("diagnose", job.subject)
    return parsed(Diagnosis, stored).cards_to_try if stored else frozenset()


def hints_for(job: Job) -> SearchHints:
    inputs, settings = job.inputs, job.settings
    wanted = settings.profile_request._replace(context=job.start.context)
    found = fitting_profile_setup(
        settings.catalog or PACKAGED,
        inputs.model,
        inputs.builds,
        inputs.machine,
        wanted,
        settings.cache_dir,
    )
    if not found:
        return SearchHints(diagnosed_cards(job))
    profile_id, setup = found
    if reviewed := with_users_choices(setup, inputs):
        job.dialogue.say(f"The reviewed profile {profile_id} fits, so it is tried first.")
    return SearchHints(diagnosed_cards(job), reviewed)
