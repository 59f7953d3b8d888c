"""What a workload reader provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from metasched.errors import UsageError
from metasched.ir.program import Program
from metasched.ir.ranges import Ranges
from metasched_runtime.signature import Array

Precision = Literal["fp32", "bf16"]
Weights = Literal["int8", "int4"]
"""What `--weights` can narrow a model's float weights to."""


class Reader(ABC):
    """Reads one form of the WORKLOAD argument."""

    name: ClassVar[str]
    example: ClassVar[str]
    """Shown to a user whose argument no reader accepts."""
    is_fallback: ClassVar[bool] = False
    """Whether it is asked only after the other readers, so that they can take its forms over."""

    @abstractmethod
    def accepts(self, spec: str) -> bool:
        """Whether `spec` has this reader's form, sound or not."""

    @abstractmethod
    def read(self, spec: str, constants: tuple[str, ...]) -> Program:
        """The program, with the named inputs constant. Raises `UsageError`."""

    def model_of(self, spec: str) -> object:
        """Where `spec` can name a model in memory: that, for a `ModelReader`. Otherwise None."""
        return None


@dataclass(frozen=True)
class ModelOptions:
    """What the user asked of a model: its input shapes, sample inputs and precision."""

    shapes: Mapping[str, tuple[tuple[int, ...], ...]] = field(default_factory=dict)
    """For some inputs, the shape or shapes to build the model for."""
    samples: Mapping[str, Array] | None = None
    """Inputs to check it on. Without them, the reader makes some up."""
    precision: Precision = "fp32"
    """With bf16, float32 contractions take bfloat16 operands. With fp32, nothing changes."""
    ranges: Ranges = field(default_factory=dict)
    """For some of the open dimensions, the sizes to be fast on."""
    fallback: bool = False
    """Whether nodes that cannot be compiled may run in the model's own framework."""
    example_inputs: Any = None
    """For a PyTorch module or function: the arguments of one call."""
    weights: Weights | None = None
    """What the float weights of matmuls are rounded to. With None, they stay as they are."""
    multiplies_halves: bool = False
    """As the back end's attribute. If so, a float16 product gets float16 operands."""
    saves_launches: bool = False
    """As the back end's attribute."""
    extends_caches: bool = False
    """As the back end's attribute. If not, no output may have `Argument.extends`."""
    offset_multiple: int = 1
    """As the back end's attribute."""
    operators: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    """The converters that plugins add, by the operators' names."""


class ModelReader(Reader):
    """Reads whole models, which bring their own constants."""

    @abstractmethod
    def read_model(self, spec: str, options: ModelOptions) -> Program:
        """Raises `UsageError`."""

    def accepts_object(self, model: object) -> bool:
        """Whether it reads this model, which is in memory."""
        return False

    def read_object(self, model: Any, options: ModelOptions) -> Program:
        """For one that it accepts, which it must leave unchanged. Raises `UsageError`."""
        raise NotImplementedError

    def read(self, spec: str, constants: tuple[str, ...]) -> Program:
        if constants:
            raise UsageError(f"--const is for operators. The weights of {spec} are constant.")
        return self.read_model(spec, ModelOptions())
