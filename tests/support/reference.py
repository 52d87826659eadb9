"""Writes docs/commands.md from the commands' own tables of options. `make docs` runs it."""

import os
from pathlib import Path

import django

PAGE = Path(__file__).parents[2] / "docs" / "commands.md"
INTRODUCTION = """\
# Commands and their options

`make docs` writes this page from the tables that the commands read, as `--help` does. A submit
command's options are also its system's directives.
"""


def _table(heading, rows):
    cells = [
        f"| `{name}` | {text} |"
        for name, text in ((n.replace("|", "\\|"), t.replace("|", "\\|")) for n, t in rows)
    ]
    return [f"| {heading} | meaning |", "|---|---|", *cells, ""]


def text():
    from portal.commands.registry import SYSTEMS
    from scheduling.dialects import DIALECTS
    from scheduling.dialects.pbs import resources as pbs
    from scheduling.dialects.sge import resources as sge

    lines = [INTRODUCTION]
    for system, commands in SYSTEMS.items():
        title = DIALECTS[system].title
        lines += [f"## {title}", ""]
        submit = next(iter(commands.values())).options
        for name, (table, _) in commands.items():
            lines += [
                f"### {name} ({title})",
                "",
                "```",
                table.usage.replace("       ", ""),
                "```",
                "",
            ]
            own = [option for option in table.options if option.key not in ("help", "version")]
            if table is not submit and len(shared := set(own) & set(submit.options)) > 5:
                names = " ".join(option.names[-1] for option in own if option in shared)
                lines += [f"As for submitting: `{names}`.", ""]
                own = [option for option in own if option not in shared]
            meanings = {}
            for option in own:
                meanings.setdefault(option.description, []).append(option.synopsis)
            if meanings:
                lines += _table("option", [("; ".join(v), k) for k, v in meanings.items()])
            if table is submit and system != "slurm":
                lines += _table("resource", {"pbs": pbs, "sge": sge}[system].RESOURCES.items())
    return "\n".join(lines)


if __name__ == "__main__":
    os.environ["DJANGO_SETTINGS_MODULE"] = "tests.settings"
    django.setup()
    PAGE.write_text(text())
