from contextlib import ExitStack

import pytest

from benchmarks.campaign import Campaign


@pytest.mark.needs("namespaces", "nftables", "postgresql", "sshd")
def test_every_promise_holds_through_one_of_each_brief_fault():
    with ExitStack() as stack:
        (campaign := Campaign(stack)).run(jobs=130, faults=13, seed=1, brief=True)
        broken = list(campaign.broken_promises())
        assert not broken, campaign.keep_evidence()
        assert (len(campaign.faults), len(campaign.accepted)) == (13, 130)
        assert campaign.figures()["new leaders"] > 0
