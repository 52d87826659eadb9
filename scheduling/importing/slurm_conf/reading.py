"""Reading Slurm's files of `Key=Value`, and recording what becomes of each setting."""

import glob
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from scheduling.core import units
from scheduling.core.errors import RequestError, excerpt
from scheduling.importing.report import Report
from scheduling.importing.sources import FileError, Source

Tables = dict[str, dict[str, dict[str, Any]]]  # The site file's lists of tables, each by name.
Value = TypeVar("Value")
CARRIED, PARTLY, DROPPED, NEEDLESS = (
    "Carried over", "Carried over in part", "Not carried over", "Not needed"
)  # fmt: skip
MAX_FILES = 1000
MAX_CHARACTERS = 16 * units.MB  # In one file.
_ENTITIES = ("nodename", "partitionname", "nodeset", "downnodes", "frontendname")
_PAIR = re.compile(
    r'\s*([A-Za-z][\w.]*)\s*=(?:\s*"([^"]*)"|(?:\s+(?![\w.]+\s*=))?([^\s"]*))(?=\s|$)'
)
_SYNONYMS = {"procs": "cpus", "feature": "features", "shared": "oversubscribe"}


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


class Conf:
    """A slurm.conf. `records` has its lines of each kind, with those of DEFAULT merged in."""

    def __init__(self, path: Path, report: Report) -> None:
        self.report = report
        self.all_settings: list[Setting] = []
        self.cluster = Record(report, {})
        self.records = defaultdict[str, list[Record]](list)
        self._file_count = 0
        defaults = defaultdict[str, dict[str, Setting]](dict)
        for settings in self._lines(path, ()):
            kind = next(iter(settings))
            if kind not in _ENTITIES:
                self._add_to_cluster(settings)
            elif settings[kind].text.upper() == "DEFAULT":
                settings.pop(kind).verdict = CARRIED
                defaults[kind] |= settings
            else:
                self.records[kind].append(Record(report, defaults[kind] | settings))
        for kind in ("gres", "topology"):
            if (beside := path.with_name(f"{kind}.conf")).exists():
                self.records[kind] = [Record(report, each) for each in self._lines(beside, ())]

    def _add_to_cluster(self, settings: dict[str, Setting]) -> None:
        for key, setting in settings.items():
            if earlier := self.cluster.settings.get(key):
                is_list = key in ("prolog", "epilog")
                reason = "only the last is run" if is_list else "a later line gives it again"
                earlier.mark(DROPPED if is_list else NEEDLESS, reason)
            self.cluster.settings[key] = setting

    def _lines(self, path: Path, outer: tuple[Path, ...]) -> Iterator[dict[str, Setting]]:
        """Yield the settings of each line of a file, and of the files that it includes."""
        self._file_count += 1
        try:
            for number, text in _joined_lines(path):
                try:
                    if included := re.fullmatch(r"include\s+(.+)", text, re.I):
                        for each in self._included(included[1], (*outer, path)):
                            yield from self._lines(each, (*outer, path))
                    else:
                        settings = _parse_line(text, str(path), number)
                        self.all_settings += settings.values()
                        yield settings
                except ValueError as error:
                    self.report.add_bad_line(str(path), number, error)
        except FileError as error:
            self.report.add_bad_line(str(path), error.line, error)

    def _included(self, name: str, outer: tuple[Path, ...]) -> list[Path]:
        """Return the files of an Include. They are beside slurm.conf if it has been copied."""
        cluster = self.cluster.peek("clustername")
        pattern, home = Path(name.strip('"').replace("%c", cluster)), outer[0].parent
        tails = [Path(*pattern.parts[start:]) for start in range(1, len(pattern.parts))]
        for each in [*tails, pattern] if pattern.is_absolute() else [pattern]:
            if found := [home / match for match in sorted(glob.glob(str(each), root_dir=home))]:
                break
        else:
            raise ValueError(f"there is no file {excerpt(name)} to include")
        if {each.resolve() for each in found} & {each.resolve() for each in outer}:
            raise ValueError(f"{excerpt(name)} includes itself")
        if self._file_count + len(found) > MAX_FILES or len(outer) > 16:
            raise ValueError(f"there may be {MAX_FILES:,} files at most, 16 deep")
        return found

    def summarise(self) -> None:
        """Count the settings of each verdict, and list all but those that were carried over."""
        counts = Counter(setting.verdict for setting in self.all_settings)
        for verdict in (CARRIED, PARTLY, DROPPED, NEEDLESS):
            self.report.totals[f"Settings {verdict.lower()}"] = f"{counts[verdict]:,}"
        for verdict in (DROPPED, PARTLY, NEEDLESS):
            alike = defaultdict[tuple[str, str, str], list[Setting]](list)
            for setting in self.all_settings:
                if setting.verdict == verdict:
                    alike[setting.file, setting.key.lower(), setting.reason].append(setting)
            for (file, _, reason), (first, *others) in alike.items():
                more = f" and {len(others):,} more" if others else ""
                place = f"{Path(file).name}, line {first.line}{more}"
                self.report.add(verdict, f"{place}: {first.key}={excerpt(first.text)}: {reason}")


def _joined_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield each line that is not empty, without its comment and with its continuations."""
    parts: list[str] = []
    lines = Source(path, path.name, max_characters=MAX_CHARACTERS).lines()
    for number, line in enumerate([*lines, ""], 1):
        text = re.split(r"(?<!\\)#", line, maxsplit=1)[0].replace("\\#", "#").rstrip()
        parts.append(text.removesuffix("\\"))
        if not text.endswith("\\"):
            if whole := "".join(parts).strip():
                yield number - len(parts) + 1, whole
            parts = []


def _parse_line(text: str, file: str, number: int) -> dict[str, Setting]:
    settings = {}
    position = 0
    while position < len(text):
        if not (pair := _PAIR.match(text, position)):
            raise ValueError(f"expected Key=Value at '{excerpt(text[position:].strip())}'")
        key = _SYNONYMS.get(pair[1].lower(), pair[1].lower())
        settings[key] = Setting(pair[1], pair[2] or pair[3] or "", file, number)
        position = pair.end()
    return settings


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
