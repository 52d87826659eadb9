"""Translating slurm.conf, with its includes, gres.conf and topology.conf, into a site file.

    reading.py      the files' syntax, and the record of what became of each setting
    cluster.py      the settings of the whole cluster
    nodes.py        nodes, their generic resources and their switches
    partitions.py   partitions, which become queues
    unused.py       why each other setting is not needed, or is not carried over

A translator takes the settings that it knows. Whatever none has taken is reported by unused.py, so
no setting can be dropped in silence.
"""

from pathlib import Path
from typing import Any

from scheduling.importing.report import Report
from scheduling.importing.slurm_conf import cluster, nodes, partitions, reading, unused
from scheduling.importing.slurm_conf.reading import Conf


def translate(path: Path, report: Report) -> dict[str, Any]:
    """Return the site file's tables. Faults, and what falls short, are added to the report."""
    conf = Conf(path, report)
    if report.bad_count:
        return {}
    tables: reading.Tables = {key: {} for key in ("resources", "projects", "qos", "limits")}
    site = cluster.translate(conf, tables)
    tables["nodes"] = nodes.translate(conf, tables)
    tables["queues"] = partitions.translate(conf, tables, site)
    if not (tables["nodes"] or tables["queues"] or report.bad_count):
        report.add_bad_line(str(path), None, "it has no NodeName and no PartitionName")
    unused.explain(conf)
    report.totals |= {"Nodes": f"{len(tables['nodes']):,}", "Queues": f"{len(tables['queues']):,}"}
    conf.summarise()
    listed = {
        key: [{"name": n, **each} for n, each in rows.items()] for key, rows in tables.items()
    }
    return {"site": site, **listed}
