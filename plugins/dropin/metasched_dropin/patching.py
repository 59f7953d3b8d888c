"""`metasched.patch_onnxruntime`, for libraries that make their own sessions."""

from typing import Any

from metasched.sessions import Patch, patch_with

from .session import InferenceSession


def patch_onnxruntime(**options: Any) -> Patch:
    """Make `onnxruntime.InferenceSession` metasched's, also in modules that have imported it.

    Keywords are those of `InferenceSession`, and hold for each session that is then opened.
    """
    return patch_with(InferenceSession, options)
