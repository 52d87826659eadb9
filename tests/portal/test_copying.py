"""Making a job from an earlier one. No loop runs here."""

import pytest
from django.contrib.auth.models import User
from django.utils import timezone

from scheduling.config import cluster_config
from scheduling.core.errors import RequestError
from scheduling.core.jobspec import Origin
from scheduling.core.units import GB
from scheduling.dialects import DIALECTS, parsing
from scheduling.lifecycle import resubmission
from scheduling.lifecycle.admission import admit
from scheduling.lifecycle.submit import submit
from scheduling.models import Job


def from_command_line(system, options, script="#!/bin/sh\ntrue\n"):
    dialect, user = DIALECTS[system], User.objects.get(username="owner")
    origin = Origin(timezone.localtime(), "/data/run 1", "login", {"TIDE": "high"})
    submission = parsing.parse_submission(
        script,
        origin,
        dialect,
        header=dialect,
        options=[dialect.options.scan(options.split())],
        arguments=["two words", "a\nb"],
        path="run.sh",
    )
    job = submit([(submission, admit(submission, user, cluster_config.current()))], user, "login")[
        0
    ]
    return Job.objects.get(id=job.id)


def test_a_job_is_resubmitted_at_another_size_without_its_dependencies(as_):
    first = from_command_line("sge", "-N first")
    old = from_command_line("sge", f"-V -q entry -pe mpi 2 -l h_vmem=1G -hold_jid {first.id}")
    new = resubmission.resubmit(old, old.owner, memory=6 * GB, walltime=7200)
    assert (new.mem_bytes, new.walltime_seconds, new.ncpus) == (6 * GB, 7200, 2)
    assert new.spec.process_limits["AS"] == (None, 3 * GB)
    assert (new.payload.script, new.payload.launch) == (old.payload.script, old.payload.launch)
    assert (old.dependencies.count(), new.dependencies.count()) == (1, 0)
    assert resubmission.resubmit(first, first.owner).spec == first.spec
    with pytest.raises(RequestError, match="only owner may"):
        resubmission.resubmit(old, User.objects.get(username="boss"))
