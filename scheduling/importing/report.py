"""What an import did or would do, for the command and the page alike."""

from dataclasses import dataclass, field

from scheduling.core.errors import printable

MAX_NAMED = 200  # Bad lines. The rest are counted.


@dataclass
class Report:
    is_whole: bool  # One bad line stops everything.
    totals: dict[str, str] = field(default_factory=dict)
    sections: dict[str, list[str]] = field(default_factory=dict)  # Lines, under a title.
    bad: list[str] = field(default_factory=list)
    bad_count: int = 0
    has_news: bool = False
    is_applied: bool = False

    def add(self, title: str, line: str) -> None:
        self.sections.setdefault(title, []).append(printable(line))

    def blame(self, file: str, line: int | None, why: object) -> None:
        self.bad_count += 1
        if len(self.bad) < MAX_NAMED:
            self.bad.append(printable(f"{file}, line {line}: {why}" if line else f"{file}: {why}"))

    @property
    def unnamed(self) -> int:
        return self.bad_count - len(self.bad)

    @property
    def may_apply(self) -> bool:
        return self.has_news and not (self.is_whole and self.bad_count)

    @property
    def verdict(self) -> str:
        if self.is_whole and self.bad_count:
            return "Nothing was changed. Put the bad lines right, and try again."
        if not self.has_news:
            return "There is nothing new to import."
        if not self.is_applied:
            return "This is a preview: nothing was changed."
        rest = ", but for the bad lines. Put them right and repeat it: nothing is doubled"
        return f"Imported{rest * bool(self.bad_count)}."
