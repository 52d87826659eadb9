"""The report of what an import did or would do, which the command and the page both show."""

from dataclasses import dataclass, field

from scheduling.core.errors import printable

MAX_NAMED = 200  # Bad lines that are listed one by one. The rest are only counted.


@dataclass
class Report:
    """The totals, notes and bad lines of one import."""

    all_or_nothing: bool  # One bad line stops everything.
    totals: dict[str, str] = field(default_factory=dict)
    sections: dict[str, list[str]] = field(default_factory=dict)  # Lines of text, by title.
    bad: list[str] = field(default_factory=list)
    bad_count: int = 0
    has_news: bool = False
    is_applied: bool = False

    def add(self, title: str, line: str) -> None:
        self.sections.setdefault(title, []).append(printable(line))

    def add_bad_line(self, file: str, line: int | None, reason: object) -> None:
        """Record a fault in a line of a file or, if `line` is None, in the whole file."""
        self.bad_count += 1
        if len(self.bad) < MAX_NAMED:
            self.bad.append(
                printable(f"{file}, line {line}: {reason}" if line else f"{file}: {reason}")
            )

    @property
    def unnamed(self) -> int:
        """The number of bad lines that were counted but not listed."""
        return self.bad_count - len(self.bad)

    @property
    def may_apply(self) -> bool:
        return self.has_news and not (self.all_or_nothing and self.bad_count)

    @property
    def verdict(self) -> str:
        """The report's closing sentence."""
        if self.all_or_nothing and self.bad_count and not self.is_applied:
            return "Nothing was changed. Put the bad lines right, and try again."
        if not self.has_news:
            return "There is nothing new to import."
        if not self.is_applied:
            return "This is a preview: nothing was changed."
        if self.all_or_nothing and self.bad_count:
            return "Only a part was imported. Put the fault right, and repeat it to add the rest."
        if self.bad_count:
            return (
                "Imported, but for the bad lines. Put them right and repeat it: nothing is doubled."
            )
        return "Imported."
