"""What a workload reader provides."""

from abc import ABC, abstractmethod
from typing import ClassVar

from metasched.ir.program import Program


class Reader(ABC):
    """Reads one form of the WORKLOAD argument."""

    name: ClassVar[str]
    example: ClassVar[str]
    """Shown to a user whose argument no reader accepts."""

    @abstractmethod
    def accepts(self, spec: str) -> bool:
        """Whether `spec` has this reader's form, sound or not."""

    @abstractmethod
    def read(self, spec: str, constants: tuple[str, ...]) -> Program:
        """The program, with the named inputs constant. Raises `UsageError`."""
