"""What ties a prepared step to the pages that it was given."""

from collections.abc import Hashable
from dataclasses import dataclass


@dataclass(eq=False)
class Reservation:
    """The allocator revokes it once its step could reach pages or positions that are no longer its own.

    spans         For each request: the step's first position, and the end of the room that it may write.
    started       The allocator's set of those that a forward may have left half stored. It holds no others alive.
    interrupted   A forward has stored the tokens in some layers, but not in all.
    """

    spans: dict[Hashable, tuple[int, int]]
    started: set["Reservation"]
    revoked: bool = False
    interrupted: bool = False

    def start(self) -> None:
        self.interrupted = True
        self.started.add(self)
