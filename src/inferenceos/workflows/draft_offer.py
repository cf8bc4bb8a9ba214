"""Offers to download a small relative of the model, if it is predicted to help as a draft model."""

from collections.abc import Callable

from inferenceos.errors import InferenceOSError
from inferenceos.measure.workloads.shapes import requests_text
from inferenceos.models import Model
from inferenceos.models.find import find_model
from inferenceos.prediction.siblings import ASSUMED_AGREEMENT, DraftToDownload
from inferenceos.resolve.drafts import usable_drafts
from inferenceos.units import size_text
from inferenceos.workflows.job import Job


def offer_draft_model(
    job: Job,
    note: Callable[[str], None],
    fetch_without_asking: bool,
    draft_model: DraftToDownload | None,
) -> Model | None:
    """Ask to download the draft model, and return it. Return None if that is declined or fails."""
    if draft_model is None:
        if fetch_without_asking:
            note("No draft model is downloaded, since none is predicted to add enough speed.")
        return None
    sibling, cache, dialogue = draft_model.sibling, job.settings.cache_dir, job.dialogue
    note(
        f"As a draft model, {sibling.name} is predicted to make "
        f"{requests_text(draft_model.class_name)} a further {draft_model.gain:.2f} times as fast, "
        f"if it guesses {ASSUMED_AGREEMENT:.0%} of the tokens right."
    )
    size = size_text(sibling.checkpoint_bytes or sibling.size_bytes)
    question = f"Fetch {sibling.repository} from Hugging Face (about {size})?"
    if not (fetch_without_asking or dialogue.ask(question)):
        note("To try it, tune with --fetch-draft.")
        return None
    try:
        draft = find_model(sibling.reference, cache, dialogue)
        return usable_drafts(job.inputs.model, draft, cache)[0]
    except (InferenceOSError, OSError) as error:
        note(f"The tune goes on without that draft model. {error}")
        return None
