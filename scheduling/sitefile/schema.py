"""The tables and keys of a site file, and reading one.

Each field has the name of the model field that it sets. Where the file's key differs, that key is
the field's alias. docs/site-file.md describes the keys.
"""

import tomllib
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer, model_validator
from pydantic import ValidationError as SchemaError

from scheduling.core import units
from scheduling.core.errors import did_you_mean, printable

MAX_FILE_BYTES = 16 * units.MB


class SiteFileError(Exception):
    """A fault in a site file, as one message that names the place and the cause."""


def _count_or_size(value: object) -> object:
    return units.parse_size(value) if isinstance(value, str) else value


def _lower(value: object) -> object:
    return str(value).lower() if type(value) in (str, int) else value


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _parse_days(value: object) -> object:
    if isinstance(value, str) and "".join(value.lower().split()) != "forever":
        raise ValueError('expected a number of days, without quotes, or "forever"')
    return None if isinstance(value, str) else value


def _contains_nul(value: object) -> bool:
    if isinstance(value, dict):
        value = [*value, *value.values()]
    texts = value if isinstance(value, list) else [value]
    return any(isinstance(text, str) and "\0" in text for text in texts)


Size = Annotated[
    int,
    BeforeValidator(lambda v: units.parse_size_with_unit(str(v))),
    PlainSerializer(units.format_exact_size),
]
Duration = Annotated[
    int,
    BeforeValidator(lambda v: units.parse_full_duration(str(v))),
    PlainSerializer(units.format_duration),
]
Keyword = BeforeValidator(_lower)
Days = Annotated[int | None, BeforeValidator(_parse_days), PlainSerializer(lambda days: days)]
# JSON has no dates of its own.
Day = Annotated[date, BeforeValidator(lambda v: date.fromisoformat(v) if isinstance(v, str) else v)]


class Table(BaseModel):
    """A table of the site file. A key that is left out leaves the site's value as it is."""

    model_config = ConfigDict(strict=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        keys = [field.alias or name for name, field in cls.model_fields.items()]
        for key, value in data.items() if isinstance(data, dict) else ():
            if key not in keys:
                raise ValueError(f"unknown key {key}{did_you_mean(key, keys)}")
            if _contains_nul(value):
                raise ValueError(f"{key} holds a NUL character")
        return data

    def given(self, *excluded: str) -> dict[str, Any]:
        """Return the values that the file gave, by field name, without the `excluded` fields."""
        return {name: getattr(self, name) for name in self.model_fields_set - set(excluded)}


class SiteTable(Table):
    """The site-wide settings."""

    name: str | None = None
    flavour: Annotated[Literal["pbs", "sge"], Keyword] | None = None
    default_queue: str | None = None
    default_qos: str | None = None
    backfill_depth: int | None = None
    fair_share_points: int | None = None
    age_points: int | None = None
    age_ceiling_seconds: Duration | None = Field(None, alias="age_ceiling")
    size_points: int | None = None
    fair_share_half_life_seconds: Duration | None = Field(None, alias="fair_share_half_life")
    billing: Annotated[str, Keyword] | None = None
    billing_weights: dict[str, int | float] | None = None
    max_queued_tasks: int | None = None
    lead_reservation_core_hours: int | None = None
    max_array_size: int | None = None
    node_grace_seconds: Duration | None = Field(None, alias="node_grace")
    kill_delay_seconds: Duration | None = Field(None, alias="kill_delay")
    max_processes: int | None = None
    private_jobs: bool | None = None
    private_tmp: bool | None = None
    ssh_needs_job: bool | None = None
    ssh_always_allowed: list[str] | None = None
    prolog: str | None = None
    epilog: str | None = None
    health_check: str | None = None
    health_check_resumes: bool | None = None
    fence: str | None = None
    reboot: str | None = None
    submit_filter: str | None = None
    submit_filter_time_limit_seconds: Duration | None = Field(
        None, alias="submit_filter_time_limit"
    )
    health_check_interval_seconds: Duration | None = Field(None, alias="health_check_interval")
    script_time_limit_seconds: Duration | None = Field(None, alias="script_time_limit")
    checkpoint_directory: str | None = None
    checkpoint_time_limit_seconds: Duration | None = Field(None, alias="checkpoint_time_limit")
    overload: float | None = None
    overload_seconds: Duration | None = Field(None, alias="overload_time")
    keep_environment_days: Days = None
    keep_events_days: Days = None
    keep_samples_days: Days = None
    keep_mail_days: Days = None
    keep_audit_days: Days = None


class DefaultsTable(Table):
    """What a job gets if it does not ask."""

    default_ncpus: int | None = Field(None, alias="ncpus")
    default_mem_bytes: Size | None = Field(None, alias="mem")
    default_walltime_seconds: Duration | None = Field(None, alias="walltime")


class Named(Table):
    """A table in a list, which is matched to the site's rows by its name."""

    name: str


class ResourceTable(Named):
    """A resource that the site defines."""

    kind: Annotated[str, Keyword] | None = None
    means: Annotated[str, Keyword] | None = None
    total: Annotated[int, BeforeValidator(_count_or_size)] | None = None


class NodeTable(Named):
    """A compute node or login host."""

    local: bool | None = None
    ssh: str | None = None
    host_key: str | None = None
    spool: str | None = None
    scratch: str | None = None
    cpus: int | None = None
    count_threads: bool | None = None
    mem_bytes: Size | None = Field(None, alias="mem")
    gpus: int | None = None
    gpu_devices: list[str] | None = None
    gpu_types: Annotated[list[str], BeforeValidator(_as_list)] | None = None
    count_mig_instances: bool | None = None
    shared_files: bool | None = None
    submit_host: bool | None = None
    jobs_per_core: int | None = None
    weight: int | None = None
    features: list[str] | None = None
    resources: dict[str, str | int | bool] | None = None
    require_cgroups: bool | None = None
    harvest: bool | None = None
    harvest_idle_seconds: Duration | None = Field(None, alias="harvest_idle")
    harvest_give_up_seconds: Duration | None = Field(None, alias="harvest_give_up")
    harvest_load: float | None = None
    harvest_hours: str | None = None
    drained: bool | None = None
    comment: str | None = None


class QueueTable(Named):
    """A queue."""

    route_to: list[str] | None = None
    nodes: list[str] | None = None
    min_walltime_seconds: Duration | None = Field(None, alias="min_walltime")
    max_walltime_seconds: Duration | None = Field(None, alias="max_walltime")
    default_walltime_seconds: Duration | None = Field(None, alias="default_walltime")
    max_array_size: int | None = None
    users: list[str] | None = None
    projects: list[str] | None = None
    priority: int | None = None
    unix_groups: list[str] | None = None
    hidden: bool | None = None
    exclusive: bool | None = None
    default_mem_per_core_bytes: Size | None = Field(None, alias="default_mem_per_core")
    max_mem_per_core_bytes: Size | None = Field(None, alias="max_mem_per_core")
    max_mem_per_node_bytes: Size | None = Field(None, alias="max_mem_per_node")
    placement: Annotated[str, Keyword] | None = None
    urgent: bool | None = None
    preemption_tier: int | None = None
    preemption: Annotated[str, Keyword] | None = None
    preemption_grace_seconds: Duration | None = Field(None, alias="preemption_grace")
    checkpoint: str | None = None
    checkpoint_interval_seconds: Duration | None = Field(None, alias="checkpoint_interval")
    billing: Annotated[str, Keyword] | None = None
    billing_weights: dict[str, int | float] | None = None
    enabled: bool | None = None
    started: bool | None = None


class QosTable(Named):
    """A quality of service."""

    description: str | None = None
    priority: int | None = None
    max_walltime_seconds: Duration | None = Field(None, alias="max_walltime")
    overrides_queue_walltime: bool | None = None
    charge_factor: float | None = None
    users: list[str] | None = None
    projects: list[str] | None = None
    queues: list[str] | None = None
    preemption_tier: int | None = None
    preemption: Annotated[str, Keyword] | None = None
    preemption_grace_seconds: Duration | None = Field(None, alias="preemption_grace")


class EnvironmentTable(Named):
    """A Grid Engine parallel environment."""

    rule: Annotated[str, Keyword] | None = None
    queues: list[str] | None = None


class AllocationTable(Table):
    """A project's hours for a period."""

    core_hours: int
    gpu_hours: int | None = None
    starts_on: Day | None = None
    ends_on: Day | None = None


class ProjectTable(Named):
    """A project, with its members and allocations."""

    description: str | None = None
    shares: int | None = None
    open: bool | None = None
    default_qos: str | None = None
    core_hours: int | None = None
    allocations: list[AllocationTable] = []
    leads: list[str] = []
    members: list[str] = []
    member_shares: dict[str, int] = {}
    member_cores: dict[str, int] = {}
    member_core_hours: dict[str, int] = {}


class UserTable(Named):
    """A user."""

    email: str | None = None
    account: str | None = None
    default_project: str | None = None
    admin: bool | None = None
    active: bool | None = None
    default_qos: str | None = None


class LimitTable(Named):
    """A limit on the jobs of a queue, a QOS, a project or a user."""

    queue: str | None = None
    qos: str | None = None
    project: str | None = None
    user: str | None = None
    per: Annotated[str, Keyword] | None = None
    running_jobs: int | None = None
    cores: int | None = None
    gpus: int | None = None
    mem_bytes: Size | None = Field(None, alias="mem")
    nodes: int | None = None
    resources: dict[str, int | str] | None = None
    queued_jobs: int | None = None
    queued_tasks: int | None = None


class SiteFile(Table):
    """A whole site file."""

    site: SiteTable = SiteTable.model_construct()
    defaults: DefaultsTable = DefaultsTable.model_construct()
    resources: list[ResourceTable] = []
    nodes: list[NodeTable] = []
    queues: list[QueueTable] = []
    qos: list[QosTable] = []
    parallel_environments: list[EnvironmentTable] = []
    projects: list[ProjectTable] = []
    users: list[UserTable] = []
    limits: list[LimitTable] = []

    @model_validator(mode="after")
    def _refuse_repeated_names(self) -> "SiteFile":
        for key, entries in self:
            seen = set()
            for entry in entries if isinstance(entries, list) else ():
                if entry.name in seen:
                    raise ValueError(f"[[{key}]] has {entry.name} twice")
                seen.add(entry.name)
        return self


def read(path: Path) -> SiteFile:
    """Read and check a site file, or raise `SiteFileError`."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_FILE_BYTES + 1)
            if len(text) > MAX_FILE_BYTES:
                raise SiteFileError(f"it is over {units.format_size(MAX_FILE_BYTES)}")
        data = tomllib.loads(text)
    except OSError as error:
        raise SiteFileError(error.strerror) from None
    except UnicodeError:
        raise SiteFileError("its encoding is not UTF-8; save it as UTF-8 text") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise SiteFileError(f"it is not valid TOML: {error}") from None
    return parse(data)


def parse(data: object) -> SiteFile:
    """Check a site file given as plain data, or raise `SiteFileError` for its first fault."""
    try:
        return SiteFile.model_validate(data)
    except SchemaError as errors:
        first = errors.errors()[0]
        message = first["msg"].removeprefix("Value error, ")
        raise SiteFileError(
            printable(f"{_describe_location(first['loc'], data)}{message}")
        ) from None


def _describe_location(location: tuple[int | str, ...], data: Any) -> str:
    """Turn pydantic's location of an error into a prefix such as `queues "cpu", max_walltime: `."""
    words: list[str] = []
    for step in location:
        if isinstance(step, int):
            data = data[step]
            name = data.get("name") if isinstance(data, dict) else None
            words[-1] += f' "{name}"' if name else f" number {step + 1}"
        elif isinstance(data, dict):
            data = data.get(step)
            words.append(step)
    return ", ".join(words) + ": " if words else ""
