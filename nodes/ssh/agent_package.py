"""Packing the agent, and the commands that it installs, into one file that `python3` can run."""

import functools
import hashlib
import io
import marshal
import zipfile
from importlib.machinery import SourceFileLoader
from importlib.util import MAGIC_NUMBER, source_hash
from pathlib import Path
from types import CodeType
from typing import NamedTuple

from django.conf import settings

SOURCE = Path(__file__).parents[1] / "agent"
# The flags of bytecode that Python uses without checking the source: see PEP 552.
_UNCHECKED_HASH = (1).to_bytes(4, "little")


class Archive(NamedTuple):
    """The agent's zip file."""

    name: str  # Contains a hash of the source, so a changed agent is a new file.
    content: bytes


@functools.cache
def agent_archive() -> Archive:
    """Build the archive, with the source and the bytecode of each module.

    Python caches nothing that it compiles from an archive. A node that has another version of
    Python ignores the bytecode, and compiles the source.
    """
    buffer = io.BytesIO()
    digest = hashlib.sha256()
    with zipfile.ZipFile(buffer, "w") as archive:
        entry_point = "from fairway_agent.main import main\nmain()\n"
        archive.writestr(zipfile.ZipInfo("__main__.py"), entry_point)
        digest.update(entry_point.encode())
        for package, source in {"fairway_agent": SOURCE, "fairway_client": settings.CLIENT}.items():
            for path in sorted(source.rglob("*.py")):
                name = f"{package}/{path.relative_to(source)}"
                text = path.read_bytes()
                archive.writestr(zipfile.ZipInfo(name), text)
                archive.writestr(zipfile.ZipInfo(f"{name}c"), _bytecode(name, path, text))
                digest.update(f"{name} {len(text)}\n".encode() + text)
    return Archive(f"agent-{digest.hexdigest()[:16]}.pyz", buffer.getvalue())


def _bytecode(name: str, path: Path, text: bytes) -> bytes:
    """Return the content of a module's .pyc file."""
    code = SourceFileLoader(name, str(path)).get_code(name)  # From Python's cache, if it has one.
    assert code
    return (
        MAGIC_NUMBER
        + _UNCHECKED_HASH
        + source_hash(text)
        + marshal.dumps(_with_filename(code, name))
    )


def _with_filename(code: CodeType, name: str) -> CodeType:
    """Set the file name in code, so that a traceback on a node shows no path of this machine."""
    parts = tuple(_with_filename(c, name) if isinstance(c, CodeType) else c for c in code.co_consts)
    return code.replace(co_filename=name, co_consts=parts)


def bootstrap_source() -> str:
    return (SOURCE / "bootstrap.py").read_text()
