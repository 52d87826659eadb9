"""Reading the file that `sacctmgr dump` writes, and the limits in it."""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from scheduling.core import units
from scheduling.core.errors import excerpt
from scheduling.importing.report import Report
from scheduling.importing.slurm.reading import MAX_CHARACTERS
from scheduling.importing.slurm.settings import CARRIED, PARTLY, Record, Setting, count, words
from scheduling.importing.sources import FileError, Source

MAX_DEPTH = 32
_HEAD = re.compile(r"""(cluster|parent|account|user|qos)\s+-\s+('[^']*'|"[^"]*"|[^:\s]+)""", re.I)
# A colon without a key and an equals sign after it is part of a value, as is that of a GPU's type.
_OPTION = re.compile(
    r"""\s*:\s*(\w+)\s*=\s*('[^']*'|"[^"]*"|(?:gres/[\w.-]+:|:(?=\d)|[^:'"])*)""", re.I
)
_SYNONYMS = {
    "shares": "fairshare", "share": "fairshare", "qoslevel": "qos", "defaultacct": "defaultaccount",
    "maxtres": "maxtresperjob", "maxwall": "maxwalldurationperjob", "grpsubmit": "grpsubmitjobs",
    "maxsubmit": "maxsubmitjobs", "maxtrespu": "maxtresperuser", "maxjobspu": "maxjobsperuser",
    "maxtrespa": "maxtresperaccount", "maxjobspa": "maxjobsperaccount",
    "maxsubmitpu": "maxsubmitjobsperuser", "maxsubmitpa": "maxsubmitjobsperaccount",
}  # fmt: skip
_CAPS = {"cpu": "cores", "node": "nodes", "gres/gpu": "gpus"}
Caps = dict[str, int | str]  # By the key of a `[[limits]]` table, or by a resource's name.


@dataclass(eq=False)
class Association:
    """An account, or a user in one. The root account has the settings of the cluster."""

    name: str
    record: Record
    parent: "Association | None" = None
    accounts: list["Association"] = field(default_factory=list)
    users: list["Association"] = field(default_factory=list)

    @property
    def lineage(self) -> list["Association"]:
        """The root, each account on the way from it, and this one."""
        return [*self.parent.lineage, self] if self.parent else [self]


class Dump:
    """The accounts by name, each after its parent, and the QOS."""

    def __init__(self, path: Path, report: Report) -> None:
        self.report = report
        self.all_settings: list[Setting] = []
        self.root = self._parent = Association("root", Record(report, {}))
        self.accounts = {"root": self.root}
        self.qos: dict[str, Record] = {}
        self._has_cluster = False
        try:
            lines = Source(path, path.name, max_characters=4 * MAX_CHARACTERS).lines()
            for number, line in enumerate(map(str.strip, lines), 1):
                try:
                    if line and not line.startswith("#"):
                        self._add(line, str(path), number)
                except ValueError as error:
                    report.add_bad_line(str(path), number, error)
        except FileError as error:
            report.add_bad_line(str(path), error.line, error)
        if not (report.bad_count or self._has_cluster or self.qos):
            report.add_bad_line(str(path), None, "it has no line `Cluster - NAME`")

    def _add(self, line: str, file: str, number: int) -> None:
        if not (head := _HEAD.match(line)):
            raise ValueError(f"expected a line such as Account - 'NAME' at '{excerpt(line)}'")
        kind, name = head[1].lower(), head[2].strip("'\"")
        name = name if kind == "user" else name.lower()
        settings = {"": Setting(head[1], name, file, number, CARRIED)}
        position = head.end()
        while line[position:].strip(": "):
            if not (option := _OPTION.match(line, position)):
                raise ValueError(f"expected :Key=Value at '{excerpt(line[position:])}'")
            key = _SYNONYMS.get(option[1].lower(), option[1].lower())
            settings[key] = Setting(option[1], option[2].strip().strip("'\""), file, number)
            position = option.end()
        self._place(kind, name, Record(self.report, settings))
        self.all_settings += settings.values() if kind != "parent" else ()

    def _place(self, kind: str, name: str, record: Record) -> None:
        if kind == "cluster":
            if self._has_cluster:
                raise ValueError("it is a second cluster; import one at a time")
            self.root.record, self._has_cluster = record, True
        elif kind == "qos":
            self.qos[name] = record
        elif kind == "parent":
            if name not in self.accounts:
                raise ValueError(f"no earlier line has the account {excerpt(name)}")
            self._parent = self.accounts[name]
        elif kind == "user":
            self._parent.users.append(Association(name, record, self._parent))
        elif name in self.accounts or len(self._parent.lineage) > MAX_DEPTH:
            raise ValueError(f"{excerpt(name)} is defined twice, or lies over {MAX_DEPTH} deep")
        else:
            self.accounts[name] = Association(name, record, self._parent)
            self._parent.accounts.append(self.accounts[name])


def amounts(text: str) -> dict[str, int]:
    """Parse a list such as `cpu=8,mem=4G,gres/gpu=1`. Memory is in megabytes; -1 is left out."""
    found = {}
    for name, _, amount in (item.partition("=") for item in words(text.lower())):
        if name == "mem" and amount[-1:].isalpha():
            found[name] = units.parse_size(amount) // units.MB
        elif amount != "-1":
            found[name] = count(amount)
    return found


def caps(record: Record, resources_key: str, running_key: str = "", queued_key: str = "") -> Caps:
    """Return the caps that a record's keys for resources and for counts of jobs give."""
    found: Caps = {}
    for name, amount in (record.take(resources_key or "?", amounts) or {}).items():
        if name in _CAPS or name == "mem":
            found[_CAPS.get(name, name)] = f"{amount}MB" if name == "mem" else amount
        elif name.startswith("gres/gpu:"):
            found[name.removeprefix("gres/")] = amount
        else:
            record.mark(resources_key, PARTLY, "only cores, memory, nodes and GPUs are capped")
    # Slurm counts each task of an array as a submitted job.
    for key, own_key in ((running_key, "running_jobs"), (queued_key, "queued_tasks")):
        if key and key in record and record.peek(key) != "-1":
            found[own_key] = record.take(key, count) or 0
    return found


def limit_tables(
    name: str, scope: dict[str, str], kinds: Iterable[tuple[str, Caps]]
) -> dict[str, dict[str, Any]]:
    """Return the `[[limits]]` tables for these caps, each of which has its value of `per`."""
    tables = {}
    for per, found in kinds:
        if typed := {key: cap for key, cap in found.items() if ":" in key}:
            found = {key: cap for key, cap in found.items() if key not in typed}
        if found or typed:
            table = scope | found | {"per": per, "resources": typed}
            tables[_usable_name(f"{name}-each-{per}" if per else name)] = table
    return tables


def _usable_name(name: str) -> str:
    if re.fullmatch(r"\w[\w.-]{0,63}", name, re.A):
        return name
    digest = hashlib.sha256(name.encode()).hexdigest()[:12]
    return f"{re.sub(r'[^A-Za-z0-9]', '_', name)[:50]}-{digest}"
