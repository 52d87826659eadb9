"""The site's rules for ssh, which the daemon keeps in the spool as a shell script for PAM.

The script itself admits those who are always allowed, so that they get in even if the agent or
its Python is broken. Its argument is a stage of the login, or `install`.
"""

from __future__ import annotations

import contextlib
import os
import shlex
import sys

from ..protocol import Message
from . import pam_setup

_SCRIPT = """\
# Fairway's agent writes this file. PAM runs it for each login by ssh.
is_always_allowed() {{
    case $PAM_USER in {accounts}) return 0 ;; esac
    [ "$(id -u -- "$PAM_USER")" = 0 ] && return 0
    for group in {groups}; do
        gid=$(getent group -- "$group" | cut -d: -f3)
        case " $(id -G -- "$PAM_USER") " in *" ${{gid:-none}} "*) return 0 ;; esac
    done
    return 1
}}
if [ "$1" != install ] && is_always_allowed 2>/dev/null; then exit 0; fi
[ "$1" != exempt ] || exit 1
exec {agent} "$1"
"""


class SshRules:
    """The daemon's handling of the `ssh_rules` message."""

    def __init__(self, spool_path: str, build: str) -> None:
        self._spool_path = spool_path
        self._script = f"{spool_path}/{pam_setup.SCRIPT}"
        self._archive = f"{spool_path}/code/{build}"
        self._applies = False
        self._problem = ""

    def welcome_facts(self) -> Message:
        """Tell the controller of stored rules, which it must renew or withdraw."""
        return {"has_ssh_rules": True} if os.path.exists(self._script) else {}

    def facts(self) -> Message:
        if not self._applies:
            return {}
        return {"ssh_problem": self._problem or pam_setup.problem(self._spool_path)}

    def apply(self, rules: Message | None) -> None:
        self._applies = bool(rules)
        self._problem = ""
        try:
            if not rules:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(self._script)
            elif os.getuid() != 0:  # PAM would run, as root, what another account can write.
                self._problem = "its agent is not root"
            else:
                pam_setup.replace_file(self._script, self._text(rules["always_allowed"]), 0o700)
        except OSError as error:
            self._problem = f"cannot write {self._script}: {error.strerror}"

    def _text(self, names: list[str]) -> str:
        accounts = ["root", *(name for name in names if not name.startswith("@"))]
        agent = [sys.executable, "-IS", "-X", "utf8", self._archive, "pam", self._spool_path]
        return _SCRIPT.format(
            accounts="|".join("'" + name.replace("'", "'\\''") + "'" for name in accounts),
            groups=shlex.join(name[1:] for name in names if name.startswith("@")),
            agent=shlex.join(agent),
        )
