"""`fairway check`: shows what a job script requests, or what is wrong with it. It needs no site."""

import json
import os
import sys
from argparse import Namespace
from datetime import datetime

from portal.cli import CommandError
from scheduling.core import gpu_types, units
from scheduling.core.errors import RequestError, did_you_mean, printable
from scheduling.core.jobspec import JobSpec, Origin, Submission
from scheduling.dialects import DIALECTS, PBS, SGE, checkpointing, parsing, script
from scheduling.dialects.pbs import resources as pbs_resources
from scheduling.dialects.sge import resources as sge_resources


def run(options: Namespace) -> None:
    try:
        with open(0 if options.script == "-" else options.script, "rb") as file:
            data = file.read(script.MAX_SCRIPT_BYTES + 1)
        submission = _read(script.clean(script.decode(data)), options)
    except OSError as error:
        raise CommandError(printable(f"{options.script}: {error.strerror}")) from None
    except RequestError as error:
        raise CommandError(printable(f"{options.script}: {error}")) from None
    components = submission.components
    warnings = (w for each in components for w in each.warnings + _site_resource_warnings(each))
    for warning in dict.fromkeys(warnings):
        print(printable(f"fairway: {options.script}: warning: {warning}"), file=sys.stderr)
    specs = [component.spec for component in components]
    if options.json:
        print(json.dumps(_describe_whole(specs)))
    elif len(specs) == 1:
        print(_summary(specs[0]))
    else:
        print(*(_summary(spec, n) for n, spec in enumerate(specs)), sep="\n")


def _read(text: str, options: Namespace) -> Submission:
    """Parse a script in the dialect of --dialect, or of its directives, or of FAIRWAY_FLAVOUR."""
    flavour = SGE if os.environ.get("FAIRWAY_FLAVOUR", "").lower() == "sge" else PBS
    dialect = DIALECTS.get(options.dialect) or parsing.detect_dialect(text, flavour) or flavour
    origin = Origin(datetime.now().astimezone(), os.getcwd(), environment=dict(os.environ))
    path = "STDIN" if options.script == "-" else options.script
    return parsing.parse_submission(text, origin, dialect, header=dialect, path=path)


def _site_resource_warnings(submission: Submission) -> list[str]:
    """Return a warning for each resource that only a site can define, since it may be a typo."""
    spec = submission.spec
    names = {*spec.job_resources, *spec.node_resources}.union(*(c.resources for c in spec.chunks))
    known = {"pbs": pbs_resources.RESOURCES, "sge": sge_resources.RESOURCES}.get(spec.dialect, {})
    warnings = []
    for name in sorted(names - {"scratch", *gpu_types.RESOURCE_NAMES}):
        line = next(
            (f"line {n}: " for text, n in submission.lines.items() if name in text.lower()), ""
        )
        warnings.append(
            f"{line}{name} works only where the site defines it{did_you_mean(name, known)}"
        )
    return warnings


def describe_request(spec: JobSpec) -> dict[str, object]:
    """Return the output of --json.

    What the script leaves unsaid is null, since the site decides.
    """
    return {
        "dialect": spec.dialect,
        "name": spec.name,
        "queue": ",".join(spec.queues) or None,
        "project": spec.project or None,
        "ncpus": spec.total_cpus,
        "mem_bytes": spec.total_mem_bytes or None,
        "ngpus": spec.total_gpus,
        "walltime_s": spec.walltime_seconds or None,
        "array_indices": list(spec.indices) if spec.array else None,
        "array_limit": spec.array_limit,
        "mail_events": "".join(sorted(set(spec.mail_events.replace("f", "a")) & set("abe"))),
        "mail_to": spec.mail_to,
        "join_output": bool(spec.join) or (spec.dialect == "slurm" and not spec.stderr),
    }


def _describe_whole(specs: list[JobSpec]) -> dict[str, object]:
    """Of a heterogeneous job, give the total size, and each component's request."""
    described = describe_request(specs[0])
    if len(specs) > 1:
        memory = [spec.total_mem_bytes for spec in specs]
        described |= {
            "ncpus": sum(spec.total_cpus for spec in specs),
            "mem_bytes": sum(memory) if all(memory) else None,
            "ngpus": sum(spec.total_gpus for spec in specs),
            "components": [*map(describe_request, specs)],
        }
    return described


def _describe_checkpoints(spec: JobSpec) -> str:
    if not (chosen := checkpointing.choose(spec, "", None)):
        return ""
    method = "CRIU" if chosen.method == "criu" else f"the signal {chosen.signal}"
    if not spec.checkpoint_method and chosen.method == "signal":
        method = f"the queue's method, or else {method}"
    if chosen.interval_seconds:
        method += f", every {units.format_duration(chosen.interval_seconds)}"
    return method


def _summary(spec: JobSpec, component: int | None = None) -> str:
    memory = spec.total_mem_bytes
    walltime = spec.walltime_seconds
    rows = {
        "name": spec.name,
        "queue": ", ".join(spec.queues) or "the site's default",
        "project": spec.project or "your default",
        "cores": spec.total_cpus,
        "memory": units.format_size(memory) if memory else "the site's default",
        "GPUs": spec.total_gpus,
        "walltime": units.format_duration(walltime) if walltime else "the queue's default",
        "array": spec.array and f"{spec.array} ({units.format_count(len(spec.indices), 'task')})",
        "container": spec.container,
        "saved by": _describe_checkpoints(spec),
        "harvest": spec.harvest and spec.rerunnable and "it may run on idle workstations",
    }
    lines = [f"  {name:<9} {value}" for name, value in rows.items() if value]
    headings = [] if component else [f"A valid {DIALECTS[spec.dialect].title} script."]
    headings += [] if component is None else [f"Component {component}:"]
    return "\n".join([*headings, *lines])
