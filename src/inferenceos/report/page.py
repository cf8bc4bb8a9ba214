"""The `report` command: one run, as a page that needs nothing else, or as Markdown."""

import re
from collections.abc import Iterator, Sequence
from importlib import resources
from pathlib import Path

from inferenceos.dialogue import Dialogue
from inferenceos.errors import BadInput
from inferenceos.models.model import label_of
from inferenceos.report.content import Section, headline, sections
from inferenceos.report.export import Document
from inferenceos.resolve.saved import matching_tune
from inferenceos.settings import Settings
from inferenceos.store import open_store, parsed
from inferenceos.tuning.result import TuneResult


def report(settings: Settings, dialogue: Dialogue, form: str = "html") -> Document:
    if (form := form.lower()) not in ("html", "markdown"):
        raise BadInput(f"--format is {form!r}. It is html or markdown.")
    with open_store(settings.data_dir) as store:
        found = store.last_search(matching_tune(settings, store, dialogue)[1])
        if not found:
            raise BadInput("No tune of that model has finished. Run `inferenceos tune` first.")
        on, text, trials = found
        result = parsed(TuneResult, text)
    lay_out = _html if form == "html" else _markdown
    parts = list(sections(result, on, trials))
    return Document(
        format=form, text=lay_out(label_of(result.model, on.manifest), headline(result), parts)
    )


def _public(text: object) -> str:
    """An engine's message can hold a device's identity, or the user's name in a path."""
    text = re.sub(r"GPU-[0-9a-f-]{8,}", "a GPU", str(text).replace(str(Path.home()), "~"))
    return "".join(c if c.isprintable() else " " for c in text)


def _html(title: str, lead: str, parts: Sequence[Section]) -> str:
    import jinja2

    source = (resources.files("inferenceos.report") / "page.html").read_text(encoding="utf-8")
    pages = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    pages.filters["public"] = _public
    return pages.from_string(source).render(title=title, lead=lead, sections=parts)


def _markdown(title: str, lead: str, parts: Sequence[Section]) -> str:
    def text(words: str) -> str:
        return re.sub(r"[\\`*\[\]<>|&~#@!$]|(?<!\w)_|_(?!\w)|:(?=//)", r"\\\g<0>", _public(words))

    def lines() -> Iterator[str]:
        yield from (f"# {text(title)}", "", text(lead))
        for part in parts:
            yield from ("", f"## {part.title}", *(("", text(part.note)) if part.note else ()))
            if part.rows:
                headings = part.headings or ("", "")
                yield from ("", f"| {' | '.join(headings)} |", "|---" * len(headings) + "|")
                yield from (f"| {' | '.join(map(text, row))} |" for row in part.rows)

    return "\n".join(lines()) + "\n"
