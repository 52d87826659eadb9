"""The table of a job's fields: what the New job form and the API let a user set.

To add a field, add a line to `JobFields`. The form (portal/pages/jobs/job_form.py) and the API's
serializer (portal/api/serializers.py) are built from it. Then give the field its place in
templates/jobs/new.html, its effect in lifecycle/job_request.py, and its directives in
dialects/script_editing/.
"""

import enum
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, get_type_hints

from scheduling.core import gpu_types, units
from scheduling.core import requirements as node_requirements
from scheduling.core.errors import RequestError
from scheduling.dialects import checkpointing, containers, values

MAIL_CHOICES = [("b", "begins"), ("e", "ends"), ("a", "is aborted")]


class Kind(enum.Enum):
    """A field's type, which decides its widget in the form and its type in the API."""

    TEXT = enum.auto()
    MENU = enum.auto()  # Text in the API. The form offers choices.
    COUNT = enum.auto()
    FLAG = enum.auto()
    MAIL_EVENTS = enum.auto()


@dataclass(frozen=True)
class Field:
    """How one field is labelled, parsed and shown."""

    label: str
    parse: Callable[[str], Any]  # From what a person typed. It raises ValueError.
    kind: Kind = Kind.TEXT
    show: Callable[[Any], str] = str  # The inverse of `parse`.
    placeholder: str = ""
    form_help: str = ""
    api_help: str | None = None
    min_count: int = 1


def _count(label: str, min_count: int = 1, **texts: Any) -> Field:
    def parse_count(text: str) -> int | None:
        return units.parse_count(text, min_count) or None

    return Field(label, parse_count, Kind.COUNT, min_count=min_count, **texts)


def _duration(label: str) -> Field:
    return Field(label, parse_duration, show=units.format_duration, form_help="HH:MM:SS")


def _flag(label: str) -> Field:
    return Field(label, lambda text: text.lower() not in ("false", "0"), Kind.FLAG, lambda _: "on")


def parse_duration(text: str) -> int:
    """Return the seconds of a duration such as 02:00:00, which must not be zero."""
    if not (seconds := units.parse_full_duration(text)):
        raise ValueError("give a second at least")
    return seconds


def _parse_memory(text: str) -> int:
    size = units.parse_size_with_unit(text)
    if size < units.MB:
        raise ValueError("give 1MB at least")
    return size


def _parse_array(text: str) -> str:
    try:
        indices, limit = values.array(text.replace(" ", ""))
    except RequestError as refusal:
        raise ValueError(refusal.message) from None
    return f"{indices}%{limit}" if limit else str(indices)


def _parse_dependencies(text: str) -> str:
    if not re.match(r"[A-Za-z]", text):
        raise ValueError("give a type and ids, such as afterok:12:13")
    return text.replace(" ", "")


def _parse_mail_events(text: str) -> str:
    if set(text) - set("abe"):
        raise ValueError("expected letters from abe")
    return "".join(sorted(set(text)))


def _parse_addresses(text: str) -> str:
    return ",".join(values.addresses(text))


@dataclass(kw_only=True)
class JobFields:
    """The values of the fields, which are the same in every dialect. An empty one is not set.

    The form writes changed fields into a script in this order.
    """

    name: Annotated[str, Field("Name", values.file_safe_name, placeholder="job")] = ""
    project: Annotated[str, Field("Project", values.word, Kind.MENU)] = ""
    queue: Annotated[str, Field("Queue", values.word, Kind.MENU)] = ""
    qos: Annotated[str, Field("QOS", values.word, Kind.MENU)] = ""
    nodes: Annotated[
        int | None, _count("Nodes", placeholder="any", api_help="To spread the tasks over.")
    ] = None
    tasks: Annotated[
        int | None,
        _count(
            "Tasks",
            placeholder="1",
            form_help="MPI ranks.",
            api_help="Processes of a parallel job, in all.",
        ),
    ] = None
    cores: Annotated[
        int | None,
        _count(
            "Cores", form_help="For each task.", api_help="With `tasks` or `nodes`, for each task."
        ),
    ] = None
    memory: Annotated[
        int | None,
        Field(
            "Memory",
            _parse_memory,
            show=units.format_exact_size,
            placeholder="e.g. 8GB",
            form_help="In all.",
        ),
    ] = None
    gpus: Annotated[
        int | None,
        _count("GPUs", min_count=0, placeholder="0", form_help="In all.", api_help="In all."),
    ] = None
    gpu_type: Annotated[
        str, Field("GPU type", gpu_types.parse, placeholder="any", api_help="Such as a100.")
    ] = ""
    walltime: Annotated[int | None, _duration("Walltime")] = None
    array: Annotated[
        str,
        Field(
            "Array",
            _parse_array,
            form_help="1-100, or 1-100%10 for ten at a time.",
            api_help="Such as 1-100, or 1-100%10 for ten at a time.",
        ),
    ] = ""
    dependencies: Annotated[
        str,
        Field(
            "Waits for",
            _parse_dependencies,
            form_help="Such as afterok:12:13. Or pick a job below.",
            api_help="Such as afterok:12:13,afterany:14.",
        ),
    ] = ""
    reservation: Annotated[str, Field("Reservation", values.word, Kind.MENU)] = ""
    requirements: Annotated[
        str,
        Field(
            "Node requirements", node_requirements.validated, form_help='Such as arch == "x86_64".'
        ),
    ] = ""
    container: Annotated[
        str,
        Field(
            "Container",
            containers.parse_image,
            placeholder="e.g. ~/images/tools.sif",
            form_help="An Apptainer image to run the script in: a file, a directory or a URI.",
            api_help="An Apptainer image to run the script in: a file, a directory or a URI.",
        ),
    ] = ""
    mail: Annotated[str, Field("Mail me when it", _parse_mail_events, Kind.MAIL_EVENTS)] = ""
    mail_to: Annotated[str, Field("Send to", _parse_addresses)] = ""
    checkpoint: Annotated[
        str,
        Field(
            "Checkpoints",
            checkpointing.parse_method,
            Kind.MENU,
            api_help="signal, signal:NAME, criu or none.",
        ),
    ] = ""
    checkpoint_every: Annotated[int | None, _duration("Every")] = None
    harvest: Annotated[bool, _flag("May run on idle workstations")] = False
    hold: Annotated[bool, _flag("Hold it until I release it")] = False


FIELDS: dict[str, Field] = {
    name: annotation.__metadata__[0]
    for name, annotation in get_type_hints(JobFields, include_extras=True).items()
}


def parse(name: str, text: str) -> Any:
    """Return a field's value, from what a person typed. Raise ValueError if it is not valid."""
    text = text.strip()
    return FIELDS[name].parse(text) if text else getattr(JobFields, name)


def show(name: str, value: Any) -> str:
    """Return a field's value as the form shows it."""
    return FIELDS[name].show(value) if value else ""
