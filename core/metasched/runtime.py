"""For authors of back ends and readers: the files of an artifact, and the runtime that loads it."""

from metasched_runtime import Kernel as Kernel
from metasched_runtime import aligned as aligned
from metasched_runtime import empty as empty
from metasched_runtime import host
from metasched_runtime import load as load
from metasched_runtime.arrays import DeviceArray
from metasched_runtime.artifact import MANIFEST, Artifact, file_digest
from metasched_runtime.cpu import LIBRARY, CpuExecutable, open_linked
from metasched_runtime.dlpack import as_array
from metasched_runtime.executable import WEIGHTS_INDEX, WEIGHTS_PLACES
from metasched_runtime.frameworks import open_part, torch_namespaces
from metasched_runtime.kernel import refuse_gradients
from metasched_runtime.native import let_pool_sleep
from metasched_runtime.native.build import C_HEADER, NATIVE_LIBRARY, native_command
from metasched_runtime.native.openmp import OpenMp
from metasched_runtime.parts import PLAN
from metasched_runtime.signature import Argument as Argument
from metasched_runtime.signature import Array as Array
from metasched_runtime.signature import Signature as Signature
from metasched_runtime.state import STATE, State, serialised, state_offsets, state_views
from metasched_runtime.tensors import GIVES_TENSORS, as_tensor

__all__ = [
    "C_HEADER",
    "GIVES_TENSORS",
    "LIBRARY",
    "MANIFEST",
    "NATIVE_LIBRARY",
    "PLAN",
    "STATE",
    "WEIGHTS_INDEX",
    "WEIGHTS_PLACES",
    "Artifact",
    "CpuExecutable",
    "DeviceArray",
    "OpenMp",
    "State",
    "as_array",
    "as_tensor",
    "file_digest",
    "host",
    "let_pool_sleep",
    "native_command",
    "open_linked",
    "open_part",
    "refuse_gradients",
    "serialised",
    "state_offsets",
    "state_views",
    "torch_namespaces",
]
