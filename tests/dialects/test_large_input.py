"""The parsers at their limits: what they refuse unparsed, and what their work grows with."""

import random
import shlex
import sys
import tracemalloc
from datetime import UTC, datetime

import pytest

from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.jobspec import Origin
from scheduling.dialects import (
    DIALECTS,
    PBS,
    SGE,
    SLURM,
    options,
    parsing,
    script_editing,
    shell_assignments,
    shell_words,
    template_parameters,
    values,
    variables,
)
from scheduling.dialects.script_editing.fields import SiteNames
from scheduling.dialects.slurm import parsers

ORIGIN = Origin(datetime(2031, 1, 31, tzinfo=UTC), "/here")


def count_calls(action):
    """The number of calls that `action` makes, to functions in Python or in C."""
    events = []
    sys.setprofile(lambda *_: events.append(None))
    try:
        action()
    finally:
        sys.setprofile(None)
    return len(events)


def peak_bytes(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def outcome(split, text):
    try:
        return split(text)
    except ValueError:
        return None


def test_words_are_split_as_shlex_splits_them():
    chooser = random.Random(1)
    for _ in range(5000):
        text = "".join(chooser.choices("ab  '\"\\\n#$\u00a0", k=chooser.randint(0, 10)))
        assert outcome(shell_words.split, text) == outcome(shlex.split, text), repr(text)


@pytest.mark.parametrize("dialect", DIALECTS.values(), ids=DIALECTS)
@pytest.mark.parametrize("line", ["", "echo", "# \u201cwords\u201d", "#pbs prose", " #SBATCH -H"])
def test_reading_and_editing_a_script_makes_no_call_for_each_other_line(dialect, line):
    def calls(count):
        text = f"#!/bin/sh\n{dialect.header.prefix} --harvest\n" + f"{line}\n" * count

        def read_and_edit():
            parsing.parse_submission(
                text, ORIGIN, dialect, header=parsing.detect_dialect(text, PBS)
            )
            script_editing.write(text, dialect, {"name": "new"}, SiteNames())

        read_and_edit()  # This fills the caches.
        return count_calls(read_and_edit)

    assert calls(2000) < calls(10) + 500


def test_too_many_options_or_items_are_refused_before_they_are_parsed(monkeypatch):
    monkeypatch.setattr(options, "MAX_OPTIONS", 10)
    monkeypatch.setattr(options, "MAX_LIST_ITEMS", 100)
    monkeypatch.setattr(values, "MAX_LIST_ITEMS", 100)
    ids = ":".join(["1"] * 60)
    for parse in (
        lambda: PBS.options.scan(["-" + "V" * 11]),
        lambda: SGE.header.read("#$ -V\n" * 11, SGE.options, []),
        lambda: SLURM.options.scan(["-d", f"after:{ids}", "-d", f"wrong:{ids}"]),
        lambda: parsers.dependencies(f"wrong:{ids}:{ids}"),
        lambda: values.array("wrong," * 101),
    ):
        with pytest.raises(RequestError) as refusal:
            parse()
        assert refusal.value.error_code == ErrorCode.TOO_BIG


@pytest.mark.parametrize(
    ("dialect", "words"),
    [
        (SLURM, ["-C", "(a|b)&" * 9 + "&".join("c" * 100)]),
        (PBS, ["-l", "nodes=1" + ":fast" * 1001]),
    ],
)
def test_features_that_multiply_are_refused(dialect, words):
    script = f"#!/bin/sh\n{dialect.header.prefix} {shlex.join(words)}\n"
    with pytest.raises(RequestError, match="1,000 features at most"):
        parsing.parse_submission(script, ORIGIN, dialect, header=dialect)


def test_a_long_variable_takes_little_memory():
    text = "A=" + "a\\," * 30_000
    assert peak_bytes(lambda: variables.parse_list(text)) < 10 * len(text)
    assert variables.parse_list("A=a\\,B=1,C=2\\,") == {"A": "a,B=1", "C": "2,"}


def test_a_templates_values_cannot_multiply_the_script_beyond_its_limit():
    parameter = {"name": "A", "default": "a" * template_parameters.MAX_LENGTH, "label": ""}
    with pytest.raises(ValueError, match="would be over 4 MB"):
        template_parameters.fill("A=1\n" * 1100, [parameter], {})


@pytest.mark.parametrize("unit", ["A=1\n", "<<a ", "eval $(", "`a`"])
def test_the_search_for_a_templates_variables_is_bounded(monkeypatch, unit):
    monkeypatch.setattr(shell_assignments, "MAX_STEPS", 1000)
    with pytest.raises(ValueError, match="too many commands"):
        shell_assignments.find(unit * 600)
    assert len(shell_assignments.find("cat <<END\n" + unit * 600 + "\nEND\nB=1")) == 1
