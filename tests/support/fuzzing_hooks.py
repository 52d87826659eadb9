"""For Schemathesis: made-up paths stay in one directory, since the API moves and deletes files."""

import re

import schemathesis


def _inside(value):
    if isinstance(value, list):
        return [_inside(each) for each in value]
    return "fuzzed/" + re.sub(r"[.\\]", "", value) if isinstance(value, str) else value


@schemathesis.hook
def before_call(context, case, kwargs):
    for fields in (case.query, case.body):
        for name in {"path", "to"} & set(fields) if isinstance(fields, dict) else ():
            fields[name] = _inside(fields[name])
