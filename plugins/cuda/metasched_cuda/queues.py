"""Where a call on a caller's arrays is queued, and the workspace that it has there."""

import threading
from typing import Any, NamedTuple

from .frameworks import Framework

_GROWTH = 1.5  # A decoder needs a little more at each step.

_workspaces = threading.local()
"""By queue. Two threads could interleave their launches on one stream."""


class Queue(NamedTuple):
    framework: Framework
    device: int
    stream: int

    @classmethod
    def current(cls, framework: Framework, device: int) -> "Queue":
        return cls(framework, device, framework.stream(device))

    @property
    def is_captured(self) -> bool:
        return self.framework.is_capturing(self.device)

    def workspace(self, nbytes: int, captured: list[Any]) -> tuple[int, Any]:
        """Its address, and the array to hold until the call is queued. All kernels share it.

        A graph may be replayed on any stream, so it gets one of its own, which `captured` keeps.
        """
        if not nbytes:
            return 0, None
        if self.is_captured:
            address, array = self._allocated(nbytes)
            captured += [] if self.framework.owns_captured_memory else [array]
            return address, array
        kept: dict[Any, Any] = vars(_workspaces)
        size, found = kept.get(self, (0, None))
        if size < nbytes:
            size = max(nbytes, int(size * _GROWTH))
            kept[self] = size, (found := self._allocated(size))
        return found

    def _allocated(self, nbytes: int) -> tuple[int, Any]:
        array = self.framework.allocator((nbytes,), "uint8", self.device)()
        return self.framework.address(array), array
