"""An ONNX model as the cache knows it: its content, and what ONNX Runtime says of it."""

from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from metasched.runtime import file_digest
from metasched.sessions import (
    CPU,
    Content,
    Description,
    Unhonoured,
    plain_session,
    postponed,
    probe_of,
    quiet,
)

from .archive import Archive
from .builds import BuildOrder, ModelFiles

_ARCHIVE = "source.zip"
_METADATA = (
    "custom_metadata_map description domain graph_description graph_name producer_name version"
)
_OWN_FORMAT = b"ORTM"


class OnnxFiles(ModelFiles):
    def __init__(self, content: Content, approve: Callable[[Description], None]) -> None:
        """`approve` may raise, and so save a build that would not be used."""
        self._content, self._approve = content, approve
        # Where ONNX Runtime's releases differ, a model is read as the installed one reads it.
        self.identity = content.identity, _peer_stamp()
        self.copy: Path | None = None
        """The file that a build has read."""
        self.archive: Archive

    def build_order(self, work: Path, entry: Path) -> BuildOrder:
        self.copy = self._content.copy_to(work / "model")
        description = _described(self.copy)
        self._approve(description)
        self._content.archive(self.copy.parent, work / _ARCHIVE)
        (work / _ARCHIVE).replace(entry / _ARCHIVE)
        return BuildOrder(self.copy, description)

    def open(self, entry: Path) -> None:
        self.archive = Archive(entry / _ARCHIVE)


def _peer_stamp() -> str | None:
    """Of the file that holds its version. A warm start does not import it."""
    spec = find_spec("onnxruntime")
    return file_digest(Path(spec.origin)) if spec and spec.origin else None


def interface_of(session: Any) -> Description:
    """What one of ONNX Runtime's sessions says of its model."""
    kinds = "inputs", "outputs", "overridable_initializers"
    values = {kind: getattr(session, f"get_{kind}")() for kind in kinds}
    meta = session.get_modelmeta()
    return {
        **{kind: [(x.name, x.shape, x.type) for x in values[kind]] for kind in kinds},
        "metadata": {key: getattr(meta, key) for key in _METADATA.split()},
    }


def _described(path: Path) -> Description:
    """With default options, since sessions with any others share it."""
    with postponed:
        import onnx

    with path.open("rb") as file:
        if file.read(8)[4:] == _OWN_FORMAT:
            raise Unhonoured("it is in ONNX Runtime's own format. Give the .onnx file instead.")
    options = quiet(None)
    options.add_session_config_entry("session.disable_prepacking", "1")
    try:
        description = interface_of(plain_session(path, options, [CPU]))
        graph = onnx.load(path, "protobuf", load_external_data=False).graph
    except Exception as error:  # Their errors have no base class of their own.
        raise Unhonoured(f"it does not open without the session's options. {error}") from None
    return description | {
        "nodes": [(node.op_type, node.name) for node in graph.node],
        "probe": probe_of(graph),
    }
