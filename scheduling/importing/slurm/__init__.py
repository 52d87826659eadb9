"""Translating Slurm's configuration, and the dump of its accounts, into site files.

    settings.py      one setting, and the record of what became of it
    reading.py       the syntax of slurm.conf, gres.conf and topology.conf
    cluster.py       the settings of the whole cluster
    nodes.py         nodes, their generic resources and their switches
    partitions.py    partitions, which become queues
    dump.py          the syntax of `sacctmgr dump`, and its limits
    associations.py  its accounts and users, which become projects and members
    qos.py           its QOS
    unused.py        why each other setting is not needed, or is not carried over

A translator takes the settings that it knows. Whatever none has taken is reported by unused.py, so
no setting can be dropped in silence. Faults, and what falls short, are added to the report.
"""

from pathlib import Path
from typing import Any

from scheduling.importing.report import Report
from scheduling.importing.slurm import associations, cluster, nodes, partitions, qos, unused
from scheduling.importing.slurm.dump import Dump
from scheduling.importing.slurm.reading import Conf
from scheduling.importing.slurm.settings import Tables, as_lists, summarise


def translate_conf(path: Path, report: Report) -> dict[str, Any]:
    conf = Conf(path, report)
    if report.bad_count:
        return {}
    tables: Tables = {key: {} for key in ("resources", "projects", "qos", "limits")}
    site = cluster.translate(conf, tables)
    tables["nodes"] = nodes.translate(conf, tables)
    tables["queues"] = partitions.translate(conf, tables, site)
    if not (tables["nodes"] or tables["queues"] or report.bad_count):
        report.add_bad_line(str(path), None, "it has no NodeName and no PartitionName")
    report.totals |= {key.title(): f"{len(tables[key]):,}" for key in ("nodes", "queues")}
    unused.explain(conf.all_settings)
    summarise(conf.all_settings, report)
    return {"site": site, **as_lists(tables)}


def translate_dump(path: Path, report: Report) -> dict[str, Any]:
    dump = Dump(path, report)
    if report.bad_count:
        return {}
    tables: Tables = {key: {} for key in ("projects", "users", "qos", "limits")}
    site = associations.translate(dump, tables)
    qos.translate(dump, tables)
    report.totals |= {key.title(): f"{len(tables[key]):,}" for key in ("projects", "users")}
    unused.explain_in_dump(dump.all_settings)
    summarise(dump.all_settings, report)
    return {"site": site, **as_lists(tables)}


TRANSLATORS = {"slurm-conf": translate_conf, "sacctmgr": translate_dump}
