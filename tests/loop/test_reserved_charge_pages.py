"""A project's pages say what its hours are reserved for, and how they are charged."""

from tests.loop.test_reservations import reserve


def test_the_overview_lists_what_holds_the_hours(loop, as_):
    def overview():
        return as_("owner").get("/projects/ocean/").text

    assert "set-aside" not in overview()
    reserve("StartTime=now+6hours Duration=10:00:00 CoreCnt=2 Accounts=ocean")
    text = overview()
    assert 'href="#set-aside"' in text and "state=running" not in text
    assert "Jan 31, 2031, 18:00" in text.partition('id="set-aside"')[2]
    assert loop.states(loop.submit("-t 10")) == ["running"]
    assert ">1 running job</a>" in overview()


def test_the_statement_and_the_guide_give_the_rules_by_which_days_are_charged(as_):
    for address in ("/projects/ocean/statement/", "/using/"):
        assert "Each day is charged the part that ran on it" in as_("lead").get(address).text
