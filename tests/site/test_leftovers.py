"""What an earlier version left in the home and the database does not harm this one."""

import json

import requests

from tests.backup.support import execute, migrated


def test_a_site_starts_healthy_over_stale_process_records_and_task_paths(new_site):
    site = new_site()
    migrated(site)
    records = site.home / "private" / "processes" / "a-part-that-was-renamed"
    records.mkdir(parents=True)
    for pid in range(3):
        (records / f"1-{pid}").write_text(json.dumps({"error": "OSError", "ended_at": 1 + pid}))
    execute(
        site,
        "INSERT INTO django_q_schedule (name, func, schedule_type, minutes, repeats, next_run) "
        "VALUES ('directory', 'portal.sign_on.syncing.in_background', 'I', 15, -1, '2999-01-01')",
    )
    site.up()

    [(path,)] = execute(site, "SELECT func FROM django_q_schedule WHERE name = 'directory'")
    assert path == "portal.sign_on.directory_sync.in_background"
    with requests.Session() as session:
        session.trust_env = False
        health = session.get(f"{site.url}/health", timeout=60).json()
    assert health == {"status": "ok", "database": "ok", "loop": "ok"}
