"""Remembers the digests of the requests that were unfinished when an engine was lost."""

from collections.abc import Set

from inferenceos.errors import Refused
from inferenceos.serving.client_request import ClientRequest

_KEPT_DIGESTS = 4096


class Suspects:
    def __init__(self) -> None:
        self._is_culprit: dict[str, bool] = {}

    def blame(self, digests: Set[str]) -> None:
        """Mark these requests as suspects, or as the culprit if it is a lone, repeat suspect.

        One loss proves nothing, since the engine may have been killed or had other requests.
        """
        marks = {digest: len(digests) == 1 and digest in self._is_culprit for digest in digests}
        merged = self._is_culprit.copy() | marks
        # The gateway's thread reads the dict concurrently, so replace it and do not mutate it.
        self._is_culprit = dict(list(merged.items())[-_KEPT_DIGESTS:])

    def clear(self, request: ClientRequest) -> None:
        if self._is_culprit:
            self._is_culprit.pop(request.digest, None)

    def must_run_alone(self, request: ClientRequest) -> bool:
        """Whether the request is a suspect. Raises Refused if it is a culprit."""
        is_culprit = self._is_culprit.get(request.digest) if self._is_culprit else None
        if is_culprit:
            raise Refused(
                "The engine crashed or hung twice on this request, so it is not run again. "
                "Change the request, or restart the service.",
                422,
            )
        return is_culprit is not None
