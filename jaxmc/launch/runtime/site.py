"""Where an experiment runs, and where it keeps its progress."""

import dataclasses
import uuid
from collections.abc import Callable, Iterator
from typing import Self

from jaxmc.launch.runtime import cluster
from jaxmc.launch.runtime.cluster import Parts
from jaxmc.launch.runtime.spread import Share, spread
from jaxmc.loo._journal import Record

# The names of checkpoints start with it, so that a later format can tell them from its own.
_FORMAT = "1"


@dataclasses.dataclass(frozen=True)
class Site:
    """A whole run, or one point of a sweep.

    Attributes:
        saved: what earlier attempts left, as `Store.saved` gives it.
        save: keeps new checkpoints.
        share: for a point of a sweep, the one device that it has.
    """

    saved: Parts
    save: Callable[[Parts], None]
    share: Share | None = None
    prefix: str = _FORMAT

    def for_point(self, name: str, share: Share) -> Self:
        return type(self)(self.saved, share.send, share, f"{self.prefix}-{name}")

    def records(self, kind: str) -> Iterator[Record]:
        """Those of earlier attempts."""
        names = (name for name in sorted(self.saved) if name.startswith(f"{self.prefix}-{kind}-"))
        return (cluster.from_bytes(self.saved[name]) for name in names)

    def part(self, kind: str, record: Record) -> Parts:
        """A checkpoint, under a name that no other device or attempt uses."""
        return {f"{self.prefix}-{kind}-{uuid.uuid4().hex}.npz": cluster.to_bytes(record)}

    def spread(self, work: Callable[[Share], None], receive: Callable[[Parts], None]) -> None:
        """`spread` over the devices that this site has."""
        if self.share is None:
            spread(work, receive)
        else:
            work(Share(slice(None), self.share.device, receive))
