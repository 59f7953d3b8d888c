"""The kit: one file with the packages that metasched needs and a machine for PyTorch lacks.

TVM's wheel alone is 100 MB. The kit has only the files that run, and compresses far better.
"""

import io
import lzma
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from importlib import metadata
from pathlib import Path

import numpy as np
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

CHECKOUT = Path(__file__).absolute().parents[2]
KIT = CHECKOUT / "build" / "gpu-kit.xz"
LIMIT = 64 << 20
"""For the kit and the checkout together."""

ALREADY_THERE = {
    "click", "cloudpickle", "jinja2", "lazy-loader", "markdown-it-py", "markupsafe", "mdurl",
    "ml-dtypes", "numpy", "packaging", "pathspec", "pluggy", "psutil", "pygments", "pyyaml", "rich",
    "scipy",
}  # fmt: skip
"""The model needs onnx, onnxruntime and onnxscript there too."""

_UNUSED = re.compile(
    r"^\.\./|/(sboms|RECORD$)|_runtime_cuda\.so$"
    r"|^tvm/(3rdparty|src|web)/|^tvm_ffi/(3rdparty/libbacktrace|src)/"
    r"|^tvm/(cmake|topi/testing|relax/frontend/(onnx|stablehlo|tflite|torch))/"
    r"|^pydantic/v1/|^xgboost/(dask|spark|testing)/"
    r"|^tvm_ffi/include/tvm/ffi/(?!c_api\.h$)"
)
_PLATFORMS = [f"manylinux{name}_x86_64" for name in ("2014", "_2_24", "_2_27", "_2_28")]
_PROJECTS = [CHECKOUT / name for name in (".", "runtime", "plugins/cuda", "plugins/tensorcore")]

# A call, or a load relative to the instruction pointer, and its 4-byte distance.
_RELATIVE = re.compile(rb"(?s)(?:\xe8|[\x48\x4c][\x8b\x8d][\x05\x0d\x15\x1d\x25\x2d\x35\x3d])....")
_REACH = 1 << 28


def prepare(python: str) -> None:
    """Write the kit for that Python on x86-64 Linux, with the versions installed here."""
    needs = [Requirement(line) for line in metadata.requires("metasched")]
    names = [need.name for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]
    pins = [f"{name}=={metadata.version(name)}" for name in names if name not in ALREADY_THERE]
    with tempfile.TemporaryDirectory() as site:
        target = [f"--python-version={python}", *(f"--platform={name}" for name in _PLATFORMS)]
        _install(Path(site), "--only-binary=:all:", *target, *pins, "hatchling")
        files = [
            str(file)
            for package in metadata.distributions(path=[site])
            if canonicalize_name(package.name) not in ALREADY_THERE
            for file in package.files
            if not _UNUSED.search(str(file))
        ]
        print("compressing, which takes some minutes", flush=True)
        KIT.parent.mkdir(exist_ok=True)
        KIT.write_bytes(pack(Path(site), files))
    tracked = subprocess.check_output(["git", "ls-files", "-z"], cwd=CHECKOUT, text=True)
    total = sum((CHECKOUT / name).lstat().st_size for name in [KIT, *tracked.split("\0")[:-1]])
    print(f"{KIT}: {KIT.stat().st_size / 2**20:.1f} MiB, or {total / 2**20:.1f} with the checkout")
    if total >= LIMIT:
        sys.exit(f"error: that is over {LIMIT >> 20} MiB.")


def install(site: Path) -> None:
    """Unpack the kit, add this checkout, and put both on the path of this process's children."""
    unpack(KIT.read_bytes(), site)
    sys.path.insert(0, str(site))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(site), os.getenv("PYTHONPATH")]))
    _install(site, "--no-index", "--no-deps", "--no-build-isolation", *map(str, _PROJECTS))


def pack(folder: Path, files: list[str]) -> bytes:
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w", format=tarfile.GNU_FORMAT) as tar:
        for name in sorted(files, key=lambda name: (Path(name).suffix, name)):
            tar.add(folder / name, name)
    data = _moved(archive.getvalue(), 1)
    options = {"id": lzma.FILTER_LZMA2, "dict_size": min(len(data), 192 << 20), "nice_len": 128}
    return lzma.compress(data, filters=[options])


def unpack(kit: bytes, folder: Path) -> None:
    with tarfile.open(fileobj=io.BytesIO(_moved(lzma.decompress(kit), -1))) as tar:
        tar.extractall(folder, filter="data")


def _moved(data: bytes, sign: int) -> bytes:
    """With sign 1, x86 code's distances become addresses, which repeat. With -1 they change back.

    xz's own filter does so only within 16 MiB, and TVM has ten times as much code. The search skips
    the bytes that change, so it finds the same places both ways.
    """
    ends = np.fromiter((match.end() for match in _RELATIVE.finditer(data)), np.int64)
    result, places = np.frombuffer(data, np.uint8).copy(), ends[:, None] + np.arange(-4, 0)
    values = result[places].view("<i4")[:, 0].astype(np.int64)
    moved = (values + sign * ends + _REACH) % (2 * _REACH) - _REACH
    values = np.where((values >= -_REACH) & (values < _REACH), moved, values)
    result[places] = values.astype("<i4")[:, None].view(np.uint8)
    return result.tobytes()


def _install(site: Path, *arguments: str) -> None:
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    pip += ["--no-warn-conflicts", f"--target={site}"]
    subprocess.run([*pip, "--no-compile", *arguments], check=True)
