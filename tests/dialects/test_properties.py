"""No text makes a parser raise anything but a refusal, and what is read can be stored and run."""

import shlex
from contextlib import suppress
from datetime import UTC, datetime
from itertools import chain

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scheduling.core.errors import RequestError
from scheduling.core.jobspec import Origin
from scheduling.dialects import (
    DIALECTS,
    hostlist,
    job_environment,
    parsing,
    script,
    values,
    variables,
)
from scheduling.dialects.base import NodeShare, RunContext
from scheduling.dialects.pbs.resources import RESOURCES as PBS_RESOURCES
from scheduling.dialects.sge.resources import RESOURCES as SGE_RESOURCES
from scheduling.indices import IndexSet
from scheduling.models import Job
from scheduling.planner.cluster import ResourceRule
from scheduling.planner.resource_request import to_resource_request

ORIGIN = Origin(datetime(2030, 1, 31, tzinfo=UTC), "/w{0}rk", environment={"A": "1", "USER": "{"})
WORDS = """
    0 1 2 7 31 1200 99999999999999999999 1.5 gb G m y n e oe gpu now hour USR1 B: ALL %j %5a
    afterok before on same singleton depend= stagein= umask= $JOB_ID $HOME
"""
ATOMS = [
    *WORDS.split(),
    *":-,=+%@?&|()[]{}_./\\'\"#$!*~",
    *(f"{name}=" for name in (*PBS_RESOURCES, *SGE_RESOURCES, "ppn")),
    *(" ", "\u2013", "\u00b2", "\u0663", "\udcff", "\u0130", "\t"),
]
VALUES = st.lists(st.sampled_from(ATOMS), max_size=6).map("".join) | st.text(max_size=8)


def option_words(dialect):
    names = st.sampled_from([*dialect.options.by_name, *["-l", "-W"] * 8])
    return st.lists(st.tuples(names, VALUES), max_size=3).map(lambda pairs: [*chain(*pairs)])


def use(submission):
    job = Job()
    job.set_spec(spec := submission.spec)
    assert Job(spec_json=job.spec_json).spec == spec
    assert spec.name.isprintable()
    to_resource_request(spec, {"scratch": ResourceRule("size")})
    share = NodeShare("n01", 1, 1, 0, [1] * len(spec.chunks))
    run = RunContext(
        1, 1, spec.indices.first if spec.array else None, "s", "u", "q", "p", "", "", [share], 0
    )
    (
        job_environment.build(spec, run),
        job_environment.output_paths(spec, run),
        job_environment.fill_path(spec.stdin, spec, run),
    )


@pytest.mark.parametrize("dialect", DIALECTS.values(), ids=DIALECTS)
@settings(max_examples=400)
@given(data=st.data())
def test_any_options_are_read_or_refused(dialect, data):
    words, in_script = data.draw(option_words(dialect)), data.draw(st.booleans())
    header = f"{dialect.header.prefix} {' '.join(words)}\n" if in_script else ""
    with suppress(RequestError):
        text = script.clean(f"#!/bin/sh\n{header}")
        options = [] if in_script else [dialect.options.scan(words, anywhere=True)]
        use(parsing.parse_submission(text, ORIGIN, dialect, header=dialect, options=options))


@pytest.mark.parametrize("dialect", DIALECTS.values(), ids=DIALECTS)
@given(st.binary(max_size=60), st.binary(max_size=60))
def test_any_bytes_are_read_or_refused(dialect, before, after):
    with suppress(RequestError):
        text = script.clean(script.decode(before + f"\n{dialect.header.prefix} -".encode() + after))
        use(parsing.parse_submission(text, ORIGIN, dialect, header=dialect))


@given(VALUES)
def test_any_text_is_an_id_or_is_refused(text):
    with suppress(RequestError):
        assert values.job_ref(text).number >= 0


@given(st.lists(st.text("'\",\\\n =aB", max_size=6), min_size=1, max_size=3))
def test_a_value_in_a_list_of_variables_can_always_be_written(texts):
    def written(text):
        quote = next((mark for mark in "'\"" if mark not in text), None)
        return quote and f"{quote}{text}{quote}"

    wanted = {f"V{n}": text for n, text in enumerate(texts) if written(text)} | {"LAST": "x"}
    assert variables.parse_list(",".join(f"{n}={written(v)}" for n, v in wanted.items())) == wanted


def test_commas_and_quotes_in_bare_values():
    found = variables.parse_list("A=1,2,3,B=it's,C=x\\,y,D,E=a\\b\n")
    assert found == {"A": "1,2,3", "B": "it's", "C": "x,y", "D": None, "E": "a\\b\n"}


RANGES = st.lists(
    st.builds(range, st.integers(0, 40), st.integers(0, 60), st.integers(1, 5)), max_size=4
)


@settings(max_examples=400)
@given(RANGES, RANGES)
def test_index_sets_behave_as_sets(first, second):
    a, b = IndexSet(first), IndexSet(second)
    x, y = set().union(*first), set().union(*second)
    assert [list(a - b), list(a & b), list(a | b)] == [sorted(x - y), sorted(x & y), sorted(x | y)]
    assert list(IndexSet.parse(str(a))) == sorted(x)
    assert (len(a), a == b, [n for n in range(70) if n in a]) == (len(x), x == y, sorted(x))


def test_a_huge_range_is_never_expanded():
    huge = IndexSet.parse("1-999999999999")
    assert str(IndexSet.parse("5-9:2") & huge) == "5-9:2"
    assert str(huge - IndexSet.of(7)) == "1-6,8-999999999999"


@given(st.lists(st.from_regex(r"[ab]{1,2}[0-9]{0,2}", fullmatch=True), min_size=1, unique=True))
def test_a_folded_list_of_nodes_expands_to_the_same_nodes(hosts):
    assert hostlist.expand(hostlist.fold(hosts)) == list(hosts)


@settings(max_examples=300)
@given(st.text("ab-= \t\x0b\x1c\xa0\u2003é$"))
def test_a_directive_with_no_quotes_is_split_as_a_shell_would(text):
    assert script.split_words(text, 1) == shlex.split(text)
