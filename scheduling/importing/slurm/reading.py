"""Reading slurm.conf and the other files of `Key=Value`."""

import glob
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from scheduling.core import units
from scheduling.core.errors import excerpt
from scheduling.importing.report import Report
from scheduling.importing.slurm.settings import CARRIED, DROPPED, NEEDLESS, Record, Setting
from scheduling.importing.sources import FileError, Source

MAX_FILES = 1000
MAX_CHARACTERS = 16 * units.MB  # In one file.
_ENTITIES = ("nodename", "partitionname", "nodeset", "downnodes", "frontendname")
_PAIR = re.compile(
    r'\s*([A-Za-z][\w.]*)\s*=(?:\s*"([^"]*)"|(?:\s+(?![\w.]+\s*=))?([^\s"]*))(?=\s|$)'
)
_SYNONYMS = {"procs": "cpus", "feature": "features", "shared": "oversubscribe"}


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
