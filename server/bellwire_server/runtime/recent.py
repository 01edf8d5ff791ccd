"""Request ids, remembered so that a retry counts once."""

from typing import Any

REMEMBERED = 10_000


class Recent(dict[str, Any]):
    """The latest ids, each with what a repeat is told."""

    def add(self, request_id: str, answer: Any) -> None:
        self[request_id] = answer
        if len(self) > REMEMBERED:
            del self[next(iter(self))]
