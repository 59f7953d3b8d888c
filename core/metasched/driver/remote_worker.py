"""This machine at work for a tuner that is elsewhere."""

import contextlib
import functools
import platform
from collections.abc import Sequence
from pathlib import Path

from metasched.driver.session import require_memory
from metasched.driver.targeting import make_builder
from metasched.driver.versions import versions
from metasched.measure.bench import Bench
from metasched.measure.cluster import WorkerSpec
from metasched.measure.measurer import LocalMeasurer, Measurement, Request
from metasched.plugins.registry import Registry
from metasched.workers.deadline import Deadline
from metasched.workers.forkserver import ForkServer
from metasched.workers.neighbours import Neighbours

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_registry = functools.cache(Registry.discover)


class RemoteWorker:
    """The local measurer, for a cluster's worker to hold. It takes one job at a time."""

    def __init__(self, order: WorkerSpec) -> None:
        """Raises `UsageError` if this machine cannot build and time what `order` asks for."""
        builder = make_builder(_registry(), order.target, order.threads)
        self._neighbours = Neighbours(Deadline())
        with contextlib.ExitStack() as stack:
            server = stack.enter_context(ForkServer.shared())
            self.bench = Bench(server, builder, host=_registry().host)
            stack.callback(self.bench.close)
            self.measurer = LocalMeasurer(self.bench)
            builder.backend.require_toolchain(builder.target)
            self.close = stack.pop_all().close

    @staticmethod
    def versions() -> dict[str, str]:
        """To compare with a spec's."""
        return versions(_registry())

    @property
    def hardware(self) -> frozenset[str]:
        """What its kernels occupy, named worldwide. Workers that share any are one device."""
        # Containers have names of their own, and share their host's kernel and cores.
        host = _BOOT_ID.read_text().strip() if _BOOT_ID.exists() else platform.node()
        return frozenset(f"{host}/{unit}" for unit in self.bench.builder.backend.units())

    @property
    def compilers(self) -> int:
        """How many programs it compiles at once."""
        return self.bench.compilers

    def measure(
        self, requests: Sequence[Request], deadline: Deadline, *, is_for_model: bool = False
    ) -> dict[int, Measurement]:
        """By position, those that were finished before the deadline.

        For a model, a task that cannot be checked alone fails its trials, and does not end the run.
        """
        self.bench.is_for_model = is_for_model
        for request in requests:
            require_memory(request.workload)
        with self._neighbours.watched():
            return dict(self.measurer.measure(requests, deadline))

    def warnings(self) -> list[str]:
        """Of noise in its trials so far."""
        return self._neighbours.warnings()
