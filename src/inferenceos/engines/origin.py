"""Records the digest of the download or source from which we installed an engine.

Unlike the digest of the installed files, it is the same on every machine.
"""

from pathlib import Path

from inferenceos.atomic import write_text
from inferenceos.engines.protocol import Build

NOTE = "inferenceos-origin.txt"


def note_origin(folder: Path, sha256: str) -> None:
    write_text(folder / NOTE, sha256)


def bind_origin(folder: Path, build: Build) -> None:
    """Add the build's digest to a new origin note, so that replacing its files voids the note."""
    note = folder / NOTE
    if note.exists() and len(words := note.read_text().split()) == 1:
        write_text(note, f"{words[0]} {build.digest}")


def attested_digests(build: Build) -> list[str]:
    """Return the digest of the build's download or source, if known, then that of its files."""
    notes = (folder / NOTE for folder in Path(build.program).parents[:3])
    words = next((note.read_text().split() for note in notes if note.is_file()), [])
    return [*words[:1], build.digest] if words[1:] == [build.digest] else [build.digest]
