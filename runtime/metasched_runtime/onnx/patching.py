"""`patch_onnxruntime`, for libraries that make their own sessions."""

import sys
from typing import Any

from metasched_runtime.onnx import session

_NAME = "InferenceSession"
_LEFT_ALONE = ("onnxruntime.capi.", "metasched", "_metasched")
"""These modules use ONNX Runtime's own class, to check a build and to run what is not compiled."""


class Patch:
    """What `patch_onnxruntime` gives. At the end of a `with` block, it is undone."""

    def __init__(self, original: type, replacement: type) -> None:
        self._original, self._replacement = original, replacement

    def undo(self) -> None:
        """Later sessions are ONNX Runtime's again. Those that are open stay compiled."""
        _rebind(self._replacement, self._original)

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *error: object) -> None:
        self.undo()


def patch_onnxruntime(artifacts: session.Folders, **keywords: Any) -> Patch:
    """Make `onnxruntime.InferenceSession` run these artifacts in place of the models of theirs.

    That also holds in modules that have imported it. Any other model is an error.
    """
    return patch_with(session.InferenceSession, {"artifacts": artifacts, **keywords})


def patch_with(kind: type, options: dict[str, Any]) -> Patch:
    """Put sessions of this class, with these keywords, in the place of ONNX Runtime's."""
    import onnxruntime

    options = options | {"artifacts": session.listed(options.get("artifacts", ()))}

    class InferenceSession(kind):  # type: ignore[misc]
        def __init__(self, *args: Any, **keywords: Any) -> None:
            super().__init__(*args, **options | keywords)

    original = onnxruntime.InferenceSession
    _rebind(original, InferenceSession)
    return Patch(original, InferenceSession)


def _rebind(old: type, new: type) -> None:
    for name, module in list(sys.modules.items()):
        # Not `getattr`, which would make a lazy module import what it has under that name.
        if getattr(module, "__dict__", {}).get(_NAME) is old and not name.startswith(_LEFT_ALONE):
            setattr(module, _NAME, new)
