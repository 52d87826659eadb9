"""The settings that have been read from Slurm's files, and the record of what becomes of each."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from scheduling.core import units
from scheduling.core.errors import RequestError, excerpt
from scheduling.importing.report import Report

Tables = dict[str, dict[str, dict[str, Any]]]  # The site file's lists of tables, each by name.
Value = TypeVar("Value")
CARRIED, PARTLY, DROPPED, NEEDLESS = (
    "Carried over", "Carried over in part", "Not carried over", "Not needed"
)  # fmt: skip


@dataclass
class Setting:
    """One `Key=Value`. Its `verdict` is empty until a translator has taken it."""

    key: str
    text: str
    file: str
    line: int
    verdict: str = ""
    reason: str = ""

    def mark(self, verdict: str, reason: str) -> None:
        self.verdict, self.reason = verdict, reason


class Record:
    """The settings of one line, such as a partition's, or those of the whole cluster."""

    def __init__(self, report: Report, settings: dict[str, Setting]) -> None:
        self.settings = settings  # By the key in lower case.
        self._report = report

    def __contains__(self, key: str) -> bool:
        return key in self.settings

    def take(self, key: str, parse: Callable[[str], Value]) -> Value | None:
        """Return a setting's value, and count it as carried over. A bad value is reported."""
        if not (setting := self.settings.get(key)):
            return None
        setting.verdict = setting.verdict or CARRIED
        try:
            return parse(setting.text)
        except (ValueError, RequestError) as error:
            self.refuse(key, str(error))
            return None

    def peek(self, key: str) -> str:
        """Return a setting's text in lower case, without taking it."""
        return self.settings[key].text.lower() if key in self else ""

    def mark(self, key: str, verdict: str, reason: str) -> None:
        if key in self:
            self.settings[key].mark(verdict, reason)

    def refuse(self, key: str, problem: str) -> None:
        setting = self.settings[key]
        if setting.reason != problem:  # A DEFAULT line's value is parsed for each line after it.
            setting.reason = problem
            text = f"{setting.key}={excerpt(setting.text)}: {problem}"
            self._report.add_bad_line(setting.file, setting.line, text)


def summarise(settings: list[Setting], report: Report) -> None:
    """Count the settings of each verdict, and list all but those that were carried over."""
    counts = Counter(setting.verdict for setting in settings)
    for verdict in (CARRIED, PARTLY, DROPPED, NEEDLESS):
        report.totals[f"Settings {verdict.lower()}"] = f"{counts[verdict]:,}"
    for verdict in (DROPPED, PARTLY, NEEDLESS):
        alike = defaultdict[tuple[str, str, str], list[Setting]](list)
        for setting in settings:
            if setting.verdict == verdict:
                alike[setting.file, setting.key.lower(), setting.reason].append(setting)
        for (file, _, reason), (first, *others) in alike.items():
            more = f" and {len(others):,} more" if others else ""
            place = f"{Path(file).name}, line {first.line}{more}"
            report.add(verdict, f"{place}: {first.key}={excerpt(first.text)}: {reason}")


def as_lists(tables: Tables) -> dict[str, list[dict[str, Any]]]:
    return {key: [{"name": n, **each} for n, each in rows.items()] for key, rows in tables.items()}


def words(text: str) -> list[str]:
    return [word for word in map(str.strip, text.split(",")) if word]


def count(text: str) -> int:
    return units.parse_count(text, 0, 2**40)


def bound(text: str) -> int:
    """Parse a count for which 0 and UNLIMITED both mean no limit, and give 0."""
    return 0 if text.lower() in ("unlimited", "infinite", "-1") else count(text)


def yes_or_no(text: str) -> bool:
    if text.lower() not in ("yes", "no", "true", "false", "1", "0", "up", "down"):
        raise ValueError("expected YES or NO")
    return text.lower() in ("yes", "true", "1", "up")
