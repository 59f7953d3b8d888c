"""Where a graph of PyTorch's runs, and what a build for that device needs."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import _pytree as pytree

from metasched import UsageError
from metasched.runtime import host


def device_of(graph: Any) -> Any:
    """Its GPU, or else the processor. Raises `UsageError`."""
    values = pytree.tree_leaves([node.meta.get("val") for node in graph.nodes])
    devices = {x.device for x in values if torch.is_tensor(x)} - {torch.device("cpu")}
    if len(devices) > 1 or any(device.type != "cuda" or torch.version.hip for device in devices):
        raise UsageError(
            f"it has tensors on {' and '.join(sorted(map(str, devices)))}. "
            "Kernels run on the CPU, or on one NVIDIA GPU."
        )
    return next(iter(devices), torch.device("cpu"))


def options_for(device: Any) -> dict[str, Any]:
    """Of `tune`."""
    if device.type == "cpu":
        return {"threads": min(torch.get_num_threads(), host.parallelism())}
    major, minor = torch.cuda.get_device_capability(device)
    return {"target": f"cuda:sm_{major}{minor}@{torch.cuda.get_device_name(device)}"}


@contextlib.contextmanager
def undisturbed(device: Any) -> Iterator[None]:
    """For a build, which runs the graph and draws numbers. Kernels load on the current GPU."""
    gpus = [device] * (device.type == "cuda")
    with contextlib.ExitStack() as stack:
        for kind in {"cpu", device.type}:
            stack.enter_context(torch.autocast(kind, enabled=False))
        for context in (
            *map(torch.cuda.device, gpus),
            torch.random.fork_rng(gpus),
            torch.no_grad(),
        ):
            stack.enter_context(context)
        yield
