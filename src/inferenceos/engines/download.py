"""Downloads an archive, and checks its SHA-256 before unpacking it."""

import hashlib
import shutil
import tarfile
from pathlib import Path

import httpx

from inferenceos.dialogue import Dialogue
from inferenceos.errors import InferenceOSError

TIMEOUT = httpx.Timeout(120, connect=10)


def download_and_unpack(url: str, sha256: str, folder: Path, dialogue: Dialogue) -> None:
    """Unpack the archive at `url` into `folder`. Raise httpx.HTTPError if the download fails."""
    folder.mkdir(parents=True, exist_ok=True)
    archive, digest = folder / Path(httpx.URL(url).path).name, hashlib.sha256()
    with (
        httpx.stream("GET", url, follow_redirects=True, timeout=TIMEOUT) as response,
        dialogue.progress(f"Downloading {archive.name}") as advance,
        archive.open("wb") as file,
    ):
        total = int(response.raise_for_status().headers.get("content-length", 0)) or None
        for chunk in response.iter_bytes():
            file.write(chunk)
            digest.update(chunk)
            advance(response.num_bytes_downloaded, total)
    if digest.hexdigest() != sha256:
        raise InferenceOSError(
            f"{archive.name} does not match its published SHA-256, so it was discarded. "
            "Try again; if it happens twice, something is altering the download."
        )
    if archive.suffix == ".zip":
        shutil.unpack_archive(archive, folder)
    else:
        with tarfile.open(archive) as tar:
            # The filter exists only from Python 3.11.4.
            tar.extraction_filter = getattr(tarfile, "data_filter", None)
            tar.extractall(folder)
    archive.unlink()
