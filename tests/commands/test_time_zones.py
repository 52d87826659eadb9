"""The caller's TZ, and the earliest and latest dates that a listing may be bounded by."""

import subprocess
from datetime import datetime

import pytest

from portal.commands.common import time_zones
from scheduling.models import Job


@pytest.mark.parametrize(
    "text",
    [
        *("JST-9", "UTC0", "UTC+3", "GMT-2", "<+0530>-5:30", "CET-1CEST,M3.5.0,M10.5.0/3", ""),
        *("AEST-10AEDT,M10.1.0,M4.1.0/3", "AAA5BBB", "NST3:30NDT1:30,J60,J300", ":UTC"),
    ],
)
def test_a_zone_is_read_as_the_c_library_reads_it(text):
    for stamp in (1_893_456_000, 1_909_094_400):  # In January and July.
        command = ["/bin/date", "-d", f"@{stamp}", "+%F %T %z"]
        wanted = subprocess.check_output(command, env={"TZ": text}, text=True)
        assert f"{datetime.fromtimestamp(stamp, time_zones.parse(text)):%F %T %z}\n" == wanted


@pytest.mark.parametrize("text", ["Mars/Base", "JST", "JST-99", "AAA1BBB,x", "../x", "/etc/passwd"])
def test_a_zone_that_cannot_be_understood_is_not_guessed(text):
    assert time_zones.parse(text) is None


@pytest.mark.parametrize("zone", ["JST-9", "Asia/Tokyo", ":/usr/share/zoneinfo/Asia/Tokyo"])
def test_times_are_read_and_printed_in_the_callers_zone(cli, zone):
    cli("sbatch --begin 2100-01-01T09:00 --wrap x", TZ=zone)
    cli("qsub -a 210001010900", "true", TZ=zone)
    assert {f"{job.not_before:%FT%R%z}" for job in Job.objects.all()} == {"2100-01-01T00:00+0000"}
    assert cli("squeue -h -o %S", TZ=zone).split() == ["2100-01-01T09:00:00"] * 2


def test_an_unknown_zone_gets_one_warning(cli):
    done = cli.run("sbatch --begin 2100-01-01T09:00", "#!/bin/sh\n", TZ="Tokio")
    assert done.stderr.count("TZ=Tokio is no known time zone, so times are in") == 1


@pytest.mark.parametrize("zone", ["JST-9", "HST10"])
def test_accounting_may_be_bounded_by_any_date(cli, zone):
    cli.finish("sbatch --wrap x")
    for bounds in ("-S 1970-01-01", "-S 0001-01-01 -E 9999-12-31T23:59:59", "-S 01/01/70"):
        assert cli(f"sacct -n -X -P -o jobid {bounds}", TZ=zone) == "1\n"
    assert cli("sacct -n -S 9999-01-01", TZ=zone) == ""
    for bounds in ("-b 197001010000 -e 999912312359", "-b 7001010000", "-b 01010000", "-d 99999"):
        assert "jobnumber" in cli(f"qacct -j {bounds}", TZ=zone)
