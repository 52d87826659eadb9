"""Simulation testing: the real scheduler, lifecycle and database under seeded commands and faults.

One seed decides everything that happens, so a failure can be replayed. CONTRIBUTING.md says how.

    The run      simulation (start here), profiles, __main__
    The world    world, clocks, database, processes, network, nodes
    The steps    users, job_requests, admins, faults, healing
    The checks   checks/, which judge the database by what records.py and the nodes have seen

This is not scheduling/simulation, which replays a workload to compare policies.
"""
