"""A directory image for Apptainer, made of this machine's own files. It has no Python."""

import re
import shutil
import subprocess
from pathlib import Path

PROGRAMS = ("sh", "bash", "env", "cat", "ls", "sleep", "hostname", "mkdir", "sort")
MARK = "/etc/image"  # Only images have this file, which holds the image's name.


def build(directory, name="image"):
    for place in ("usr/bin", "usr/lib", "usr/lib64", "etc", "tmp", "var/tmp", "opt/app", "home"):
        (directory / place).mkdir(parents=True)
    for place in ("proc", "sys", "dev", ".singularity.d/env"):
        (directory / place).mkdir(parents=True)
    for place in ("bin", "lib", "lib64"):
        (directory / place).symlink_to(f"usr/{place}")
    for place in ("etc/passwd", "etc/group"):
        (directory / place).touch()
    (directory / MARK[1:]).write_text(f"{name}\n")
    settings = "export FROM_IMAGE=image TMPDIR=/image\n"
    (directory / ".singularity.d/env/90-environment.sh").write_text(settings)
    (directory / ".singularity.d/env/99-base.sh").touch()  # Apptainer puts one in every image.
    add(directory, *(f"/usr/bin/{program}" for program in PROGRAMS))
    return directory


def add(image, *paths):
    """Copy programs, libraries or directories of them to the same paths, with what they load."""
    files = []
    for path in map(Path, paths):
        files += [each for each in path.rglob("*") if each.is_file()] if path.is_dir() else [path]
    loaded = subprocess.run(["ldd", *files], capture_output=True, text=True).stdout
    for path in {*files, *map(Path, re.findall(r"(/\S+) \(0x", loaded))}:
        if not (copy := image / path.relative_to("/")).exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, copy)
