"""The --container option, which runs a script or a step under Apptainer.

portal/client/container.py starts the container on the node.
"""

import re

from scheduling.core.jobspec import JobSpec
from scheduling.dialects import paths
from scheduling.dialects.options import Option

MAX_IMAGE_CHARACTERS = 1000
_URI = re.compile(r"[a-z][a-z0-9+.-]*://")


def parse_image(text: str) -> str:
    """Check an image's path or URI. `none` means no container, and gives ""."""
    if not 0 < len(text) <= MAX_IMAGE_CHARACTERS or not text.isprintable():
        raise ValueError(
            f"expected an image's path or URI, of 1 to {MAX_IMAGE_CHARACTERS} printable characters"
        )
    return "" if text == "none" else text


OPTION = Option(
    "--container",
    "IMAGE|none",
    "Run in this Apptainer image: a file, a directory or a URI.",
    parse_image,
    sets="container",
    extension=True,
)


def locate(image: str, directory: str) -> str:
    """Resolve an image's relative path against a directory. A leading `~` is left for the node."""
    return image if not image or _URI.match(image) else paths.join(directory, image)


def image_of(spec: JobSpec) -> str:
    """Return the image in which a job's steps run, or ""."""
    return locate(spec.container, spec.submit_dir)


def image_of_script(spec: JobSpec) -> str:
    """Return the image in which a job's script or interactive command runs, or ""."""
    return "" if spec.container_is_for_steps else image_of(spec)
