"""Lays out the report of one tune, as a self-contained HTML page or as Markdown."""

import re
from collections.abc import Iterator, Sequence
from importlib import resources
from pathlib import Path

from inferenceos.machine.gpus import without_gpu_uuids
from inferenceos.measure.trial import Trial
from inferenceos.models.model import label_of
from inferenceos.report.content import Section, headline, sections
from inferenceos.report.export import Document
from inferenceos.store import Subject
from inferenceos.store.tune_result import TuneResult


def page(result: TuneResult, subject: Subject, trials: Sequence[Trial], form: str) -> Document:
    lay_out = _html if form == "html" else _markdown
    title, parts = label_of(result.model, subject.manifest), sections(result, subject, trials)
    return Document(format=form, text=lay_out(title, headline(result), list(parts)))


def _public(text: object) -> str:
    """Remove GPU UUIDs and the home folder, which an engine's message can contain."""
    text = without_gpu_uuids(str(text).replace(str(Path.home()), "~"))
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
