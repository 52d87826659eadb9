"""The settings of slurm.conf that are about the whole cluster."""

import re
import shlex
from typing import Any

from scheduling.core.units import format_duration
from scheduling.dialects.slurm.parsers import time_limit
from scheduling.importing.slurm.reading import Conf
from scheduling.importing.slurm.settings import (
    DROPPED,
    PARTLY,
    Record,
    Tables,
    count,
    words,
    yes_or_no,
)
from scheduling.indices import MAX_TASKS
from scheduling.models.site import MIN_HALF_LIFE_SECONDS
from scheduling.planner.cluster import WEEK

_SECONDS = {
    "killwait": "kill_delay",
    "slurmdtimeout": "node_grace",
    "prologepilogtimeout": "script_time_limit",
    "healthcheckinterval": "health_check_interval",
}
# Slurm's variables for a prolog or an epilog, and the ends of the names of Fairway's.
_SCRIPT_VARIABLES = {
    "SLURM_JOB_ID": "JOB_ID", "SLURM_JOBID": "JOB_ID", "SLURM_JOB_USER": "JOB_USER",
    "SLURM_JOB_ACCOUNT": "JOB_PROJECT", "SLURM_JOB_PARTITION": "JOB_QUEUE",
    "SLURMD_NODENAME": "NODE",
}  # fmt: skip
RESOURCE_NAME = re.compile(r"[a-z_][a-z0-9_.-]{0,63}")


def translate(conf: Conf, tables: Tables) -> dict[str, Any]:
    """Return the `[site]` table."""
    cluster = conf.cluster
    site: dict[str, Any] = {}
    if name := cluster.take("clustername", str.lower):
        site["name"] = name
    if size := cluster.take("maxarraysize", count):
        site["max_array_size"] = min(size, MAX_TASKS)
    for key, own_key in _SECONDS.items():
        if seconds := cluster.take(key, count):
            site[own_key] = format_duration(seconds)
        elif seconds == 0 and key != "healthcheckinterval":
            cluster.mark(key, DROPPED, f"it cannot be 0; see site.{own_key}")
    if "jobs" in (private := cluster.take("privatedata", lambda text: words(text.lower())) or []):
        site["private_jobs"] = True
    if others := set(private) - {"jobs", "usage", "users", "accounts", "cloud", "events"}:
        cluster.mark("privatedata", PARTLY, f"{' and '.join(sorted(others))} stay visible")
    if "tmpfs" in cluster.peek("jobcontainertype"):
        site["private_tmp"] = bool(cluster.take("jobcontainertype", str))
    if "builtin" in (cluster.take("schedulertype", str.lower) or ""):
        site["backfill_depth"] = 0
    _add_licences(cluster, tables)
    return site | _scripts(cluster, "health_check_interval" in site) | _priority(cluster)


def _scripts(cluster: Record, has_interval: bool) -> dict[str, str]:
    scripts = {}
    passed_on = " ".join(f'{name}="$FAIRWAY_{own}"' for name, own in _SCRIPT_VARIABLES.items())
    for key in ("prolog", "epilog"):
        if path := cluster.take(key, str):
            paths = f"$(ls -rd {path})" if re.fullmatch(r"[\w/.-]*\*[\w/.*-]*", path) else ""
            run = f'for each in {paths}; do "$each" || exit; done' if paths else shlex.quote(path)
            user_id = 'SLURM_JOB_UID="$(id -u "$FAIRWAY_JOB_USER")"'
            scripts[key] = f"export {passed_on} {user_id}\n{run}"
            known = ", ".join([*_SCRIPT_VARIABLES, "SLURM_JOB_UID"])
            cluster.mark(key, PARTLY, f"of Slurm's variables it gets only {known}")
    if (path := cluster.take("healthcheckprogram", str)) and has_interval:
        scripts["health_check"] = shlex.quote(path)
        cluster.mark("healthcheckprogram", PARTLY, "a node is drained if it exits with a failure")
    elif path:
        cluster.mark("healthcheckprogram", DROPPED, "Slurm never runs it without an interval")
    if command := cluster.take("rebootprogram", str):
        scripts["reboot"] = command
    return scripts


def _priority(cluster: Record) -> dict[str, Any]:
    """Slurm's points are taken as they are. Fairway states those for age by the week."""
    kind = cluster.take("prioritytype", str.lower) or ""
    has_weights = any(key.startswith("priorityweight") for key in cluster.settings)
    if "basic" in kind or not (kind or has_weights):
        return {"fair_share_points": 0} if kind else {}
    ceiling = cluster.take("prioritymaxage", time_limit) or WEEK
    age_points = round((cluster.take("priorityweightage", count) or 0) * WEEK / ceiling)
    size_points = cluster.take("priorityweightjobsize", count) or 0
    if cluster.take("priorityfavorsmall", yes_or_no):
        size_points = -size_points
    if size_points:
        cluster.mark("priorityweightjobsize", PARTLY, "size is by cores, and not also by nodes")
    settings = {
        "fair_share_points": cluster.take("priorityweightfairshare", count) or 0,
        "age_points": max(age_points, 1),
        "age_ceiling": format_duration(ceiling),
        "size_points": size_points,
    }
    if (half_life := cluster.take("prioritydecayhalflife", time_limit)) is not None:
        if 0 < half_life < MIN_HALF_LIFE_SECONDS:
            half_life = MIN_HALF_LIFE_SECONDS
            cluster.mark("prioritydecayhalflife", PARTLY, "it is raised to the least, 12 hours")
        settings["fair_share_half_life"] = format_duration(half_life)
    return settings


def _add_licences(cluster: Record, tables: Tables) -> None:
    def parse(text: str) -> dict[str, int]:
        pairs = (
            re.split("[:*]", item.lower(), maxsplit=1) for item in words(text.replace(";", ","))
        )
        return {name: count(total[0]) if total else 1 for name, *total in pairs}

    for name, total in (cluster.take("licenses", parse) or {}).items():
        if RESOURCE_NAME.fullmatch(name):
            tables["resources"][name] = {"total": total}
        else:
            cluster.mark("licenses", PARTLY, "a name such as ansys@flex cannot be a resource's")
