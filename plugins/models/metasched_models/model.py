"""A model, as a reader gives it to the core."""

from collections.abc import Sequence
from dataclasses import dataclass

from metasched.backends import Program
from metasched.searching import Bench, Candidate, Failure

from .assembly.model_assembly import ModelAssembly
from .variants import ModelData


@dataclass(frozen=True, eq=False)
class Model(ModelData):
    """How a program's tasks make up a whole model: their calls, and the weights."""

    def assembly(self, bench: Bench, program: Program) -> ModelAssembly:
        return ModelAssembly(bench, program, self)

    def race(
        self,
        bench: Bench,
        program: Program,
        finalists: Sequence[Sequence[Candidate]],
        seconds: float,
    ) -> list[list[float | Failure]] | Failure:
        return self.assembly(bench, program).race(finalists, seconds)
