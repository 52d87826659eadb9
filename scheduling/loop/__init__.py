"""The scheduling loop, which does the work of Slurm's slurmctld.

Start with `Scheduler._run_pass` in scheduler.py, which lists the steps of a pass. The other modules
are those steps, and the process that runs them:

    The process   qcluster, main_loop, periodic_tasks, gc_tuning
    Jobs          active_jobs, job_loader, due_actions, fair_queue, dependencies, job_errors
    Starts        dispatcher, launcher, fencing, reason_updater
    Results       agent_reports, multinode_results
    Nodes         node_manager, health_checks, node_failure, launch_failure_drain
    Migration     load_balancer, workstations
    Accounting    accounting_cache, daily_charges

The rules for what starts where are in scheduling/planner, and those for how a job changes state
are in scheduling/lifecycle.
"""
