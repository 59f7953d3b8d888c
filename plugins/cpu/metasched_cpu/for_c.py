"""What C needs in an artifact: the header, the native library, and a manifest for `fscanf`."""

from collections.abc import Iterator, Mapping, Sequence

import tvm_ffi

from metasched.backends import WEIGHTS, Argument, Signature
from metasched.rules import CpuTarget
from metasched.runtime import C_HEADER, LIBRARY, NATIVE_LIBRARY, STATE, WEIGHTS_PLACES, host
from metasched.sizes import Size, as_tree, from_tree

from . import linker

INDEX = "metasched.txt"

_POSTFIX = {
    name: f"{{}} {{}} {symbol}".format
    for name, symbol in {"+": "+", "*": "*", "//": "/", "min": "<", "max": ">"}.items()
}


def files_for_c(
    signatures: Sequence[Signature], target: CpuTarget, files: Mapping[str, tuple[str, int]]
) -> dict[str, bytes]:
    lines = [f"format {3 if WEIGHTS_PLACES in files else 2}"]
    lines += [f"feature {host.FEATURE_FLAGS[name]}" for name in target.features]
    lines += [f"library ./{NATIVE_LIBRARY.name}"]
    lines += [f"threads {target.threads * target.keeps_threads}", f"library {files[LIBRARY][0]}"]
    for key, name in (("weights", WEIGHTS), ("places", WEIGHTS_PLACES), ("state", STATE)):
        if name in files:
            stored_name, size = files[name]
            blob = Argument(stored_name, "uint8", (size,))
            lines.append(f"{key} {_describe(0, 'w', blob)}")
    for variant, signature in enumerate(signatures):
        lines += _lines(variant, signature)
    return {
        C_HEADER.name: C_HEADER.read_bytes(),
        NATIVE_LIBRARY.name: linker.native_library(target.machine),
        INDEX: "".join(f"{line}\n" for line in lines).encode(),
    }


def _lines(variant: int, signature: Signature) -> Iterator[str]:
    for position, constant in enumerate(signature.constants):
        yield f"argument {_describe(variant, 'c', constant, is_kept=position in signature.kept)}"
    groups = {
        "p": signature.packed,
        "z": signature.sizes,
        "i": signature.passed,
        "s": signature.state,
        "o": signature.results,
        "u": signature.updated,
        "n": signature.state,
    }
    for role, group in groups.items():
        for argument in group:
            yield f"argument {_describe(variant, role, argument)}"
            extents = [Size.named(argument.name)] if argument.is_size else argument.extents
            for axis, extent in enumerate(extents):
                if isinstance(extent, Size):
                    yield f"formula d {axis} {_postfix(extent, signature)} ;"
    for each in signature.requirements:
        yield f"formula r 0 {_postfix(each.size, signature)} ;{' '.join(each.reason.split())}"
    if signature.serves is not None:
        yield f"formula s 0 {_postfix(signature.serves, signature)} ;"


def _postfix(size: Size, signature: Signature) -> str:
    def dimension(name: str) -> str:
        origin = signature.origins[name]
        extent = f"@{signature.passed.index(origin.argument)}.{origin.axis}"
        is_plain = (origin.scale, origin.offset) == (1, 0)
        return extent if is_plain else f"{extent} {-origin.offset} + {origin.scale} /"

    return str(from_tree(as_tree(size), dimension, _POSTFIX))


def _describe(variant: int, role: str, argument: Argument, *, is_kept: bool = False) -> str:
    dtype, nbytes = tvm_ffi.dtype(argument.dtype), 0 if argument.dims else argument.nbytes
    shape = [-1 if isinstance(extent, Size) else extent for extent in argument.extents]
    indices = argument.accepted or (0, 0)
    kind = argument.dtype, int(dtype.type_code), dtype.bits, int(argument.is_scalar), int(is_kept)
    name = argument.name.replace("\n", " ")
    return " ".join(map(str, (variant, role, *kind, *indices, nbytes, len(shape), *shape, name)))
