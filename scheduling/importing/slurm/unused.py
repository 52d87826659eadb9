"""Why each setting that no translator has taken is not needed, or is not carried over."""

import re

from scheduling.importing.slurm.settings import DROPPED, NEEDLESS, Setting

_FILTER = "a submit filter can do it"
# Each has a pattern for a whole `key=value` in lower case. The first that matches decides.
_RULES = (
    (r".*=(.*/none|none|no|off|0|unlimited|infinite)?", NEEDLESS, "it turns nothing on"),
    (r"minnodes=1|jobrequeue=1|returntoservice=.*|enforcepartlimits=.*", NEEDLESS, "it is so here"),
    (r"prologflags=.*|x11parameters=.*|usepam=.*", NEEDLESS, "see the manual on access to nodes"),
    (r"mpi(default|params)=.*", NEEDLESS, "srun offers PMI-1, PMI-2 and PMIx at once"),
    (r"accountingstorageenforce=.*", NEEDLESS, "projects and limits are always enforced"),
    (
        r"(slurm(ctld|d)\w*(host|addr|port|file|dir|user|debug|timeout|parameters)|slurmuser"
        r"|(control|backup)(machine|addr|controller)|auth\w*|cred\w*|crypto\w*|plugindir|port"
        r"|statesavelocation|communicationparameters|\w*(message|tcp|batchstart|eio)timeout"
        r"|treewidth|debugflags|logtimeformat|slurmsched\w*|srunportrange|bcastaddr)=.*",
        NEEDLESS,
        "it is about Slurm's own daemons",
    ),
    (
        r"(accountingstorage\w*|accountingstore\w*|jobacctgather\w*|minjobage|maxjobcount"
        r"|prioritycalcperiod)=.*",
        NEEDLESS,
        "Fairway measures and keeps every job itself",
    ),
    (
        r"(proctracktype|taskplugin\w*|grestypes|autodetect|cores|cpus|links|flags"
        r"|unkillablestep\w*|healthchecknodestate|launchtype|fastschedule)=.*",
        NEEDLESS,
        "each node's agent finds its hardware, and confines jobs by itself",
    ),
    (r"node(addr|hostname)=.*", DROPPED, "give the address to `fairway node add --name`"),
    (r"(jobsubmit|clifilter)plugins=.*", DROPPED, "write the same rules as a submit filter"),
    (r"(minnodes|defmemper\w+|defcpupergpu|maxcpusper\w+|exclusiveuser)=.*", DROPPED, _FILTER),
    (r"qos=.*", DROPPED, "give its caps as [[limits]] of the queue"),
    (r"priorityweightqos=.*", DROPPED, "give each QOS its priority in points"),
    (r"(suspend|resume)\w*=.*", DROPPED, "Fairway does not power nodes down"),
    (r"(topology\w*|switch\w*|linkspeed|routeplugin)=.*", DROPPED, "placement ignores switches"),
    (r"schedulerparameters=.*", DROPPED, "the planner's one setting is site.backfill_depth"),
    (r"(preemptmode|gracetime)=.*", DROPPED, "it is used only with preempt/partition_prio"),
    (r"(task|srun)(prolog|epilog)=.*", DROPPED, "srun has options for it, but the site has none"),
    (r"mail(prog|domain)=.*", DROPPED, "mail goes by FAIRWAY_EMAIL_URL, to users' addresses"),
    (r"(downnodes|state|reason)=.*", DROPPED, "drain those nodes with `fairway node drain`"),
    (r"jobcomp\w*=.*", DROPPED, "read finished jobs with sacct or the API"),
    (r"acctgather\w*=.*", DROPPED, "Fairway does not measure that"),
)
_UNKNOWN = "Fairway has no such setting"
_IN_DUMP = {
    "adminlevel": (DROPPED, "an admin here is root on every node, so make each one yourself"),
    "organization": (NEEDLESS, "it is only a label"),
    "maxwalldurationperjob": (DROPPED, f"only a queue or a QOS has a walltime; {_FILTER}"),
}
# These turn off something that Fairway does.
_NOT_OFF = {
    "jobrequeue": f"jobs are rerunnable unless they say not; {_FILTER}",
    "propagateresourcelimits": "a job gets its submitter's limits unless it says --propagate=NONE",
    "enforcepartlimits": "a job that its queue could never run is always refused",
    "mailprog": "mail is sent to those who ask for it",
}


def explain_in_dump(settings: list[Setting]) -> None:
    for setting in (each for each in settings if not each.verdict):
        if setting.text.lower() in ("", "-1", "none"):
            setting.mark(NEEDLESS, "it turns nothing on")
        else:
            setting.mark(*_IN_DUMP.get(setting.key.lower(), (DROPPED, _UNKNOWN)))


def explain(settings: list[Setting]) -> None:
    for setting in (each for each in settings if not each.verdict):
        key, text = setting.key.lower(), setting.text.lower()
        found = (rule[1:] for rule in _RULES if re.fullmatch(rule[0], f"{key}={text}"))
        if key in _NOT_OFF and text in ("0", "no", "none"):
            setting.mark(DROPPED, _NOT_OFF[key])
        else:
            setting.mark(*next(found, (DROPPED, _UNKNOWN)))
