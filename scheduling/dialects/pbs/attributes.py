"""Parses PBS's `-W`: dependencies, file staging and the other additional attributes."""

import re

from scheduling.core import units
from scheduling.core.errors import ErrorCode, RequestError, did_you_mean, excerpt
from scheduling.core.jobspec import Condition, Staging, Submission
from scheduling.dialects import values
from scheduling.dialects.options import GivenOption, one_of, yes_or_no

_WITHOUT_EFFECT = {
    "run_count": "Fairway counts a job's runs itself",
    "create_resv_from_job": "make one with pbs_rsub",
    "release_nodes_on_stageout": "a job keeps its nodes to the end",
    "tolerate_node_failures": "a job ends if it loses a node",
    "x": "it is meant for Moab",
}
_KEYS = ("depend", "block", "group_list", "umask", "sandbox", "stagein", "stageout")
_OUTCOMES = ("", "ok", "notok", "any")
_KINDS = [f"{when}{outcome}" for when in ("after", "before") for outcome in _OUTCOMES]


def apply(requests: list[GivenOption], submission: Submission) -> None:
    """Apply each `-W`. The dependencies of one source add up, and replace those of earlier ones."""
    conditions: list[Condition] | None = None
    for given in requests:
        with given.quoted_in_errors():
            for item in re.split(r",(?=\w+=)", given.text):
                key, _, value = item.partition("=")
                key = key.lower()
                value = value.strip("\"'")
                if key == "depend":
                    conditions = conditions or []
                    conditions += _parse_dependencies(value)
                else:
                    _set_attribute(submission, key, value)
    if conditions is not None:
        submission.conditions = conditions


def _set_attribute(submission: Submission, key: str, value: str) -> None:
    spec = submission.spec
    if key == "block":
        submission.wait = yes_or_no(value)
    elif key == "group_list":
        if submission.project_before_group is None:
            submission.project_before_group = spec.project
        spec.project = spec.group = values.word(re.split("[@,]", value)[0])
        spec.group_is_required = False
    elif key == "umask":
        if not re.fullmatch(r"0?[0-7]{1,3}", value):
            raise ValueError("expected an octal mask such as 022")
        spec.umask = int(value, 8)
    elif key == "sandbox":
        spec.sandbox = one_of("home", "private")(value) == "private"
    elif key == "max_run_subjobs":
        spec.array_limit = units.parse_count(value)
    elif key in ("stagein", "stageout"):
        for item in value.split(","):
            if not (match := re.fullmatch(r"([^@]+)@([\w.-]+):(.+)", item)):
                raise ValueError("expected JOB_PATH@HOST:STORAGE_PATH")
            values.path(item)
            spec.staging.append(Staging("in" if key == "stagein" else "out", *match.groups()))
    elif key in _WITHOUT_EFFECT:
        submission.warnings.append(f"-W {key} has no effect: {_WITHOUT_EFFECT[key]}")
    else:
        raise ValueError(f"unknown attribute {excerpt(key)}{did_you_mean(key, _KEYS)}")


def _parse_dependencies(text: str) -> list[Condition]:
    """Parse the value of `depend=`. A `before` type is stored as an `after` of the other job."""
    conditions = []
    for item in text.split(",") if text else ():
        # A subjob range has a colon of its own, inside the brackets.
        kind, *names = re.split(r":(?!\d{1,18}\])", item)
        # Torque has kinds of its own for arrays, such as afterokarray and afterstartarray.
        kind = kind.lower().removesuffix("array").removesuffix("start")
        if kind == "on" and len(names) == 1:
            conditions.append(Condition("on", count=units.parse_count(names[0])))
        elif kind in _KINDS and names:
            conditions += (
                Condition(
                    kind.replace("before", "after"),
                    values.job_ref(name),
                    mirrored=kind.startswith("before"),
                    needs_run=True,
                )
                for name in names
            )
        else:
            hint = "" if kind in _KINDS else did_you_mean(kind, _KINDS)
            raise RequestError(
                ErrorCode.DEPENDENCY, f"expected a type and ids, such as afterok:12{hint}"
            )
    return conditions
