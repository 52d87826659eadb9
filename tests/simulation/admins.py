"""What admins and project leads change. To simulate another setting, add a row to `CHANGES`.

A change that can keep jobs from starting must be undone by `lift_restrictions`.
"""

import re
from argparse import Namespace
from contextlib import redirect_stdout, suppress
from io import StringIO

from nodes.models import Node
from portal.cli import CommandError
from portal.cli import node as node_commands
from scheduling.accounting import members
from scheduling.cluster import draining
from scheduling.core.errors import RequestError
from scheduling.lifecycle.change_set import Actor
from scheduling.models import Limit, Membership, Project, Reservation, Usage
from scheduling.sitefile.schema import SiteFileError
from tests.simulation.checks.snapshot import parts_of
from tests.simulation.processes import Crash
from tests.simulation.world import (
    ADMIN,
    AMPLE_HOURS,
    MEMBERS,
    QUEUES,
    USERS,
    apply_settings,
    node_table,
)

EXTRA_NODES = ("x1", "x2")  # Only these come and go, so that every job can run in the end.
QOS = ("gold", "silver")
SUBMIT_FILTER = """
def filter_job(job):
    if job.cores == 3:
        job.refuse("three cores are refused")
    job.comment = "filtered"
"""


def _call(world, text, function, *arguments, **options):
    """Make a change in a web worker. It may be refused, and the worker may crash."""
    world.note(f"admin: {text}")
    with suppress(Crash, RequestError, SiteFileError, CommandError), redirect_stdout(StringIO()):
        world.call(function, *arguments, **options)


def apply(world, **sections):
    _call(world, sections, apply_settings, **sections)


def _any_node(world):
    return world.random.choice(list(Node.objects.order_by("id").values_list("name", flat=True)))


def _any_member(world):
    memberships = Membership.objects.order_by("id").select_related("user", "project")
    return world.random.choice(list(memberships))


def _tight_hours(world, **whose):
    """Return a number of core-hours that leaves little beyond what has been used."""
    used = sum(Usage.objects.filter(**whose).values_list("core_seconds", flat=True))
    return int(used / 3600) + world.random.choice((1, 5, 30))


# Nodes


def drain_node(world):
    world.command(ADMIN, f"scontrol update NodeName={_any_node(world)} State=DRAIN Reason=fan")


def drain_and_migrate(world):
    node = Node.objects.get(name=_any_node(world))
    _call(world, f"drain {node}", draining.set_drained, [node.pk], True)
    for attempt in world.checks.snapshot.attempts.values():
        if node.pk in (part["node"] for part in parts_of(attempt.placement)):
            world.records.jobs[attempt.job_id].may_be_requeued = True
    _call(world, f"migrate jobs off {node}", draining.migrate_jobs, [node], Actor())


def resume_nodes(world):
    if names := Node.objects.filter(drained=True).order_by("id").values_list("name", flat=True):
        world.command(ADMIN, f"scontrol update NodeName={','.join(names)} State=RESUME")


def add_node(world):
    apply(world, nodes=[node_table(world.random.choice(EXTRA_NODES))])


def remove_node(world):
    options = Namespace(nodes=[world.random.choice(EXTRA_NODES)])
    _call(world, f"remove {options.nodes}", node_commands.remove, options)


# Queues and limits


def change_queue(world):
    random = world.random
    names = list(Node.objects.order_by("id").values_list("name", flat=True))
    settings = {
        "started": random.random() < 0.6,
        "enabled": random.random() < 0.8,
        "priority": random.choice((0, 500, 5000)),
        "preemption_tier": random.choice((0, 1, 2)),
        "placement": random.choice(("pack", "spread")),
        "nodes": random.choice(([], random.sample(names, len(names) - 1))),
    }
    key = random.choice(list(settings))
    apply(world, queues=[{"name": random.choice(list(QUEUES)), key: settings[key]}])


def change_queue_terms(world):
    random = world.random
    settings = {
        "exclusive": random.random() < 0.3,
        "hidden": random.random() < 0.5,
        "unix_groups": random.choice(([], [], ["no-such-group"])),
        "default_mem_per_core": random.choice(("256MB", "512MB")),
        "max_mem_per_core": random.choice(("1GB", "1TB")),
        "max_mem_per_node": random.choice(("8GB", "1TB")),
    }
    key = random.choice(list(settings))
    apply(world, queues=[{"name": random.choice(list(QUEUES)), key: settings[key]}])


def change_qos(world):
    """Jobs get a QOS as their owner's default. Only a queue makes them preemptible."""
    random, name = world.random, world.random.choice(QOS)
    settings = {
        "priority": random.choice((0, 3000)),
        "charge_factor": random.choice((0.0, 0.5, 2.0)),
        "max_walltime": random.choice(("02:00:00", "999:00:00")),
        "overrides_queue_walltime": random.random() < 0.5,
        "queues": random.choice(([], [], ["batch", "suspends"])),
        "projects": random.choice(([], [], ["ocean"])),
        "preemption_tier": random.choice((None, 0, 1, 2)),
        "preemption": random.choice(("", "never")),
        "preemption_grace": random.choice(("00:00:00", "00:00:10")),
    }
    chosen = {key: settings[key] for key in random.sample(list(settings), 3)}
    users = [{"name": user, "default_qos": name} for user in random.sample(USERS, 2)]
    apply(world, qos=[{"name": name, **chosen}], users=users)


def weigh_node(world):
    apply(world, nodes=[{"name": _any_node(world), "weight": world.random.randint(1, 3)}])


def change_submit_filter(world):
    source = world.random.choice(("", SUBMIT_FILTER))
    apply(world, site={"submit_filter": source, "submit_filter_time_limit": "00:00:20"})


def change_policy(world):
    choices = {
        "backfill_depth": (0, 1, 5, 20),
        "age_ceiling": ("0:00:00", "0:05:00"),
        "size_points": (0, 2000, -2000),
        "fair_share_half_life": ("0:00:00", "12:00:00", "168:00:00"),
    }
    apply(world, site={key: world.random.choice(values) for key, values in choices.items()})


def change_billing(world):
    weights = {"cores": 0.7, "mem_gb": 0.13, "gpus": 2.5}
    rule, weights = world.random.choice((("node_share", {}), ("sum", weights), ("max", weights)))
    settings = {"billing": rule, "billing_weights": weights}
    if queue := world.random.choice((None, None, *QUEUES)):
        apply(world, queues=[{"name": queue, **settings}])
    else:
        apply(world, site=settings)


def choose_default_project(world):
    member = _any_member(world)
    apply(world, users=[{"name": member.user.username, "default_project": member.project.name}])


def set_limit(world):
    random, scale = world.random, world.profile.nodes
    scopes = {
        "all": {},
        "each-user": {"per": "user"},
        "each-project": {"per": "project"},
        "batch": {"queue": "batch"},
        "ocean": {"project": "ocean", "per": "user"},
        "gold": {"qos": "gold", "per": "user"},
        "each-job": {"per": "job"},
        "cy": {"user": "cy"},
    }
    caps = {
        "running_jobs": random.randint(1, scale * scale // 2),
        "cores": random.randint(2 * scale, 16 * scale),
        "gpus": random.randint(2, 8),
        "nodes": random.randint(2, 4 * scale),
        "mem": f"{random.randint(8, 32 * scale)}GB",
        "resources": {random.choice(("gpu:large", "licence")): random.randint(2, 4)},
        "queued_tasks": world.profile.max_live_jobs,
    }
    name, cap = random.choice(list(scopes)), random.choice(list(caps))
    apply(world, qos=[{"name": "gold"}], limits=[{"name": name, **scopes[name], cap: caps[cap]}])


def delete_limit(world):
    if limits := list(Limit.objects.order_by("id")):
        limit = world.random.choice(limits)
        _call(world, f"delete the limit {limit}", limit.delete)


# People and projects


def disable_user(world):
    if not world.is_repeating_call:  # A disabled user's repeat would never learn the job's id.
        apply(world, users=[{"name": world.random.choice(USERS), "active": False}])


def enable_users(world):
    apply(world, users=[{"name": name, "active": True} for name in USERS])


def set_allocation(world):
    name = world.random.choice(list(MEMBERS))
    hours = world.random.choice((AMPLE_HOURS, _tight_hours(world, project__name=name)))
    apply(world, projects=[{"name": name, "core_hours": hours}])


def cap_member(world):
    member = _any_member(world)
    hours = _tight_hours(world, project=member.project, user=member.user)
    caps = {
        "max_cores": world.random.choice((None, 8 * world.profile.nodes)),
        "max_core_hours": world.random.choice((None, hours)),
        "shares": world.random.randint(1, 5),
    }
    _call(world, f"{member.user} in {member.project}: {caps}", members.change, member, **caps)


def remove_member(world):
    member = _any_member(world)
    _call(world, f"remove {member.user} from {member.project}", members.remove, member)


def add_members(world):
    for project in Project.objects.order_by("id"):
        present = set(project.memberships.values_list("user__username", flat=True))
        for name in MEMBERS[project.name]:
            if name not in present:
                _call(world, f"add {name} to {project}", members.add, project, name)


# Reservations


def reserve(world):
    random = world.random
    user = random.choice((ADMIN, ADMIN, MEMBERS["ocean"][0]))
    what = random.choice((f"Nodes={_any_node(world)}", "CoreCnt=16", "CoreCnt=48"))
    period = f"StartTime=now+{random.choice((0, 30, 600))} Duration={random.choice((2, 15, 90))}"
    line = f"scontrol create reservation {period} {what} Accounts={','.join(MEMBERS)}"
    done = world.command(user, line)
    if done and done.returncode == 0:
        world.reservation_ids.append(int(re.search(r"\d+", done.stdout)[0]))


def change_reservation(world):
    if world.reservation_ids:
        number = world.random.choice(world.reservation_ids)
        changes = ("Duration+=10", "Duration-=1", "StartTime=now+300", f"Nodes={_any_node(world)}")
        world.command(ADMIN, f"scontrol update Reservation={number} {world.random.choice(changes)}")


def override_priority(world):
    if job := world.pick_job():
        lines = ("top {}", "update JobId={} Priority=1", "update JobId={} Priority=9000")
        world.command(ADMIN, f"scontrol {world.random.choice(lines).format(job.id)}")


def delete_reservation(world):
    if world.reservation_ids:
        number = world.reservation_ids.pop(world.random.randrange(len(world.reservation_ids)))
        world.command(ADMIN, f"pbs_rdel R{number}")


def lift_restrictions(world):
    """Undo every change that may keep a job from starting."""
    for limit in Limit.objects.order_by("id"):
        _call(world, f"delete the limit {limit}", limit.delete)
    resume_nodes(world)
    apply(
        world,
        users=[{"name": name, "active": True} for name in USERS],
        qos=[{"name": name, "queues": [], "projects": [], "max_walltime": None} for name in QOS],
        queues=[{"name": name, "started": True, "enabled": True, "nodes": []} for name in QUEUES],
        projects=[{"name": name, "core_hours": AMPLE_HOURS} for name in MEMBERS],
    )
    add_members(world)
    for member in Membership.objects.exclude(max_cores=None, max_core_hours=None).order_by("id"):
        _call(world, "lift a cap", members.change, member, max_cores=None, max_core_hours=None)


def delete_all_reservations(world):
    for number in Reservation.objects.order_by("id").values_list("id", flat=True):
        world.command(ADMIN, f"pbs_rdel R{number}")


# Each change, and how often it is chosen.
CHANGES = {
    drain_node: 2,
    drain_and_migrate: 1,
    resume_nodes: 4,
    add_node: 2,
    remove_node: 2,
    change_queue: 3,
    change_queue_terms: 2,
    change_qos: 3,
    weigh_node: 1,
    change_submit_filter: 1,
    change_policy: 1,
    change_billing: 1,
    choose_default_project: 1,
    set_limit: 4,
    delete_limit: 3,
    disable_user: 1,
    enable_users: 2,
    set_allocation: 3,
    cap_member: 3,
    remove_member: 1,
    add_members: 2,
    reserve: 4,
    change_reservation: 3,
    override_priority: 3,
    delete_reservation: 1,
    lift_restrictions: 4,
}


def change_something(world):
    change = world.choose(CHANGES)
    change(world)
