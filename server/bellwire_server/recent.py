"""What is remembered for a caller that may come back: with a retry, or after a silence."""

from typing import Any

REMEMBERED = 10_000


class Recent(dict[str, Any]):
    """The latest ids, each with what is kept for it."""

    def add(self, key: str, kept: Any) -> None:
        self.pop(key, None)
        self[key] = kept
        if len(self) > REMEMBERED:
            del self[next(iter(self))]
