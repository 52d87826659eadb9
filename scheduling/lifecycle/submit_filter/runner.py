"""The program of a submit filter's worker. It imports nothing of Fairway's.

Its first line of input has the filter's source, and each further one a request. All are JSON, as
are its answers. What the filter itself prints goes to the standard error, and so to the log.
"""

import copy
import json
import os
import signal
import sys
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

MAX_WARNINGS = 20


class _Refusal(BaseException):
    """It is no Exception, so that a filter's own `except Exception` cannot undo a refusal."""


class Job:
    """A request as the filter gets it."""

    def __init__(self, facts: dict[str, Any], fields: dict[str, Any]) -> None:
        vars(self).update(facts, **copy.deepcopy(fields), _fields=fields, _warnings=[])

    def __setattr__(self, name: str, value: object) -> None:
        if name not in self._fields:
            raise AttributeError(f"job.{name} cannot be set; these can: {', '.join(self._fields)}")
        vars(self)[name] = value

    _fields: dict[str, Any]
    _warnings: list[str]

    def warn(self, message: object) -> None:
        self._warnings.append(str(message))

    def refuse(self, message: object) -> NoReturn:
        raise _Refusal(str(message))


def _answer(function: Callable[[Job], object], question: dict[str, Any]) -> dict[str, Any]:
    job = Job(question["facts"], question["fields"])
    try:
        if (returned := function(job)) is not None and returned is not job:
            raise TypeError(f"filter_job returned {returned!r}; to refuse, call job.refuse(TEXT)")
    except _Refusal as refusal:
        return {"refusal": refusal.args[0]}
    fields = question["fields"]
    changes = {name: value for name in fields if (value := getattr(job, name)) != fields[name]}
    return {"changes": changes, "warnings": job._warnings[:MAX_WARNINGS]}


def main() -> None:
    questions, answers = open(os.dup(0), "rb"), open(os.dup(1), "w")  # noqa: SIM115
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    source = json.loads(questions.readline())
    module: dict[str, Any] = {}
    for line in questions:
        question = json.loads(line)
        signal.alarm(question["seconds"] + 5)  # In case the process that would kill this has died.
        try:
            if not module:
                loaded: dict[str, Any] = {"__name__": "submit_filter"}
                exec(compile(source, "submit_filter", "exec"), loaded)
                module = loaded
            answer = json.dumps(_answer(module["filter_job"], question))
        except Exception:
            answer = json.dumps({"failure": traceback.format_exc(-5)})
        signal.alarm(0)
        sys.stdout.flush()
        print(answer, file=answers, flush=True)


if __name__ == "__main__":
    main()
