"""A large, full site: stand-in nodes, one real node, a long queue and a long history.

The queued jobs are copies of some that `sbatch` submitted. They have 100 owners in ten projects, 84
shapes of 1 to 256 cores and twelve walltimes, drawn anew for every five jobs; no two have the same
name or output file. The real node has the default queue to itself.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import psycopg

from benchmarks import long_history, stand_ins
from benchmarks.with_site import fresh_site, real_node
from tests.support.servers import ME
from tests.support.site import Shell, Site
from tests.support.waiting import until

USERS, PROJECTS, QUEUES = 100, 10, ("cpu", "long")
_ON_ONE_NODE = [f"-c {cores}" for cores in (1, 2, 3, 4, 6, 8, 16)]
_SHAPES = [
    f"-p {queue} {size} --mem-per-cpu {memory}M"
    for queue in QUEUES
    for size in (*_ON_ONE_NODE, "-n 4")
    for memory in (500, 1000, 2000, 3000, 4000)
] + [f"-p {queue} {size}" for queue in QUEUES for size in ("-N 1 --exclusive", "-n 256")]
_HOURS = [1, 2, 3, 4, 6, 8, 12, 18, 24, 48, 72, 168]
_DRAWS = """
    CREATE TEMPORARY TABLE draw AS
    SELECT {last} + n AS n, {first} + abs(hashtext('shape' || n / 5)) % {shapes} AS model,
        3600 * (ARRAY{hours})[1 + abs(hashtext('time' || n / 5)) % {hour_count}] AS seconds,
        now() - ({count} - n) * interval '1 day' / {count} AS moment, members.*
    FROM generate_series(1, {count}) n JOIN (
        SELECT row_number() OVER () - 1 AS place, user_id AS member, p.id AS team,
            username AS member_name, p.name AS team_name
        FROM scheduling_membership JOIN scheduling_project p ON p.id = project_id
            JOIN auth_user u ON u.id = user_id
        WHERE p.name LIKE 'team%'
    ) members ON place = abs(hashtext('owner' || n / 5)) % {users}
    ORDER BY 1"""
_SPEC = """(spec_json::jsonb || jsonb_build_object('name', 'case' || n, 'project', team_name,
    'stdout', '/tmp/case' || n || '.out', 'walltime_seconds', seconds))::text"""
_COPIES = {
    "job": {"id": "n", "owner_id": "member", "project_id": "team", "name": "'case' || n"}
    | {"submit_key": "''", "spec_json": _SPEC, "walltime_seconds": "seconds"}
    | {"account": "member_name", "submitted_at": "moment", "wait_code": "''", "wait_reason": "''"},
    "task": {"id": "nextval(pg_get_serial_sequence('scheduling_task', 'id'))", "job_id": "n"},
    "payload": {"job_id": "n"},
}


def site_file(site: Site, node_count: int) -> str:
    names = [f"s{n:04}" for n in range(1, node_count)]
    text = '[site]\ndefault_queue = "small"\n' + real_node(site) + stand_ins.nodes(names)
    text += '[[queues]]\nname = "small"\nnodes = ["n01"]\n'
    text += "".join(f'[[queues]]\nname = "{queue}"\nnodes = {names}\n' for queue in QUEUES)
    text += f'[[projects]]\nname = "ocean"\nmembers = ["{ME}"]\n'
    for team in range(PROJECTS):
        members = [f"user{n}" for n in range(team, USERS, PROJECTS)]
        text += f'[[projects]]\nname = "team{team}"\nmembers = {members}\n'
    return text


def query_value(site: Site, query: str) -> int:
    with psycopg.connect(site.database_url) as database:
        return database.execute(query).fetchall()[0][0]


def jobs(site: Site, state: str) -> int:
    unfinished = "SELECT count(*) FROM scheduling_job WHERE ended_at IS NULL"
    return query_value(site, f"{unfinished} AND state = '{state}'")


def _copy_jobs(site: Site, models: list[int], count: int) -> None:
    facts = {"first": models[0], "last": models[-1], "shapes": len(models), "count": count}
    with psycopg.connect(site.database_url, autocommit=True) as database:
        database.execute("SET session_replication_role = replica")  # No checks of foreign keys.
        database.execute(_DRAWS.format(**facts, hours=_HOURS, hour_count=len(_HOURS), users=USERS))
        for name, changes in _COPIES.items():
            table, key = f"scheduling_{name}", "id" if name == "job" else "job_id"
            columns = database.execute(f"SELECT * FROM {table} LIMIT 0").description
            values = ", ".join(changes.get(c.name, f'"{c.name}"') for c in columns)
            rows = f"SELECT {values} FROM draw JOIN {table} ON {key} = model ORDER BY n"
            database.execute(f"INSERT INTO {table} {rows}")
            database.execute(f"VACUUM ANALYZE {table}")
        database.execute(f"UPDATE scheduling_turn SET next_number = {models[-1] + count + 1}")


def fill(site: Site, node_count: int, waiting: int, finished: int) -> None:
    """Store the history, the waiting jobs, and enough more to fill the nodes.

    The site is left down.
    """
    stand_ins.prepare(site)
    shell = Shell(site.up(site_file(site, node_count)), site.directory.parent)
    shell.finish("sbatch -o /dev/null --wrap true")
    long_history.fill(site.database_url, finished)
    models = [shell.submit(f"sbatch -t 60 {shape} --wrap 'sleep 1h'") for shape in _SHAPES]
    site.down()
    _copy_jobs(site, models, waiting + 5 * node_count)


def wait_until_ready(site: Site, node_count: int) -> None:
    """Wait until every node is connected, and every job runs or has a reason for waiting."""
    connected = "SELECT count(*) FROM nodes_node WHERE connected"
    until(lambda: query_value(site, connected) == node_count, "the nodes", 300)
    unexplained = """SELECT count(*) FROM scheduling_job
        WHERE ended_at IS NULL AND state = 'queued' AND wait_code IN ('', 'unavailable')"""
    until(lambda: not query_value(site, unexplained), "the jobs' reasons", 300)


@contextmanager
def large_site(node_count: int, waiting: int, finished: int) -> Iterator[Site]:
    """On the stand-ins, one job ends each second and others take its place."""
    with fresh_site() as site:
        try:
            fill(site, node_count, waiting, finished)
            with stand_ins.answering(site, ends_a_second=1):
                wait_until_ready(site.up(), node_count)
                yield site
        finally:
            if site.process and site.process.poll() is None:
                site.down()  # With its jobs, which need not be cancelled.
