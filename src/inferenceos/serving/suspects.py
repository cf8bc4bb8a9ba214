"""Remembers, by digest alone, the requests that an engine was working on when it was lost."""

from collections.abc import Set

from inferenceos.errors import Refused
from inferenceos.serving.client_request import ClientRequest

_KEPT_DIGESTS = 4096


class Suspects:
    def __init__(self) -> None:
        self._is_culprit: dict[str, bool] = {}

    def blame(self, digests: Set[str]) -> None:
        """One loss proves nothing, since the engine may have been killed or had other requests."""
        marks = {each: len(digests) == 1 and each in self._is_culprit for each in digests}
        # The gateway's thread reads the map meanwhile, so it is replaced and not changed.
        self._is_culprit = dict([*(self._is_culprit.copy() | marks).items()][-_KEPT_DIGESTS:])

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
