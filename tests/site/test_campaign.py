"""A short run of the fault campaign of benchmarks/campaign.py."""

from contextlib import ExitStack

import pytest

from benchmarks.campaign import Campaign
from tests.backup.support import migrated
from tests.support.templates import copy_postgresql


@pytest.mark.needs("namespaces", "nftables", "postgresql", "sshd")
def test_every_promise_holds_through_one_of_each_brief_fault(new_site):
    def prepare(sites):
        copy_postgresql(migrated(new_site("postgresql")).database_url, sites[0].database_url)
        for site in sites:
            site.with_short_timers()

    with ExitStack() as stack:
        (campaign := Campaign(stack, prepare)).run(jobs=130, faults=13, seed=1, brief=True)
        broken = list(campaign.broken_promises())
        assert not broken, campaign.keep_evidence()
        assert (len(campaign.faults), len(campaign.accepted)) == (13, 130)
        assert campaign.figures()["new leaders"] > 0
