"""The agent and the commands that it installs, packed as one file that `python3` can run."""

import functools
import hashlib
import io
import zipfile
from pathlib import Path
from typing import NamedTuple

from django.conf import settings

SOURCE = Path(__file__).parent / "agent"


class Archive(NamedTuple):
    name: str  # Follows from the content, so a changed agent is a new file.
    content: bytes


@functools.cache
def agent_archive() -> Archive:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        entry_point = "from fairway_agent.main import main\nmain()\n"
        archive.writestr(zipfile.ZipInfo("__main__.py"), entry_point)
        for package, source in {"fairway_agent": SOURCE, "fairway_client": settings.CLIENT}.items():
            for path in sorted(source.rglob("*.py")):
                name = f"{package}/{path.relative_to(source)}"
                archive.writestr(zipfile.ZipInfo(name), path.read_bytes())
    content = buffer.getvalue()
    return Archive(f"agent-{hashlib.sha256(content).hexdigest()[:16]}.pyz", content)


def bootstrap_source() -> str:
    return (SOURCE / "bootstrap.py").read_text()
