"""What a cost model provides."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from metasched.ir.workload import Workload
from metasched.language.trial import Candidate, Trial
from metasched_runtime.signature import Array


class CostModel(ABC):
    """Predicts how fast candidates will be. One model serves all the tasks of a program."""

    @abstractmethod
    def update(self, workload: Workload, trials: Sequence[Trial]) -> None:
        """Learn from new trials, failed ones included."""

    @abstractmethod
    def predict(self, workload: Workload, candidates: Sequence[Candidate]) -> Array:
        """Each candidate's speed, as a share of the fastest measured for this workload."""
