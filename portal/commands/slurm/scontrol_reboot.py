"""`scontrol reboot` and `scontrol cancel_reboot`."""

from portal.commands.common.call import Call
from portal.commands.slurm.scontrol_arguments import parse_hosts, parse_pairs
from scheduling.cluster import rebooting
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.dialects import hostlist

_NEXT_STATES = {"": "", "resume": "resume", "down": "drain", "drain": "drain"}


def reboot(call: Call, words: list[str]) -> int:
    rebooting.check_may_reboot(call.user)
    pairs = parse_pairs([word for word in words if "=" in word])
    others = [word for word in words if "=" not in word]
    nodes = [word for word in others if word.lower() != "asap"]
    state = pairs.get("nextstate", "").lower()
    if pairs.keys() - {"nextstate", "reason"} or state not in _NEXT_STATES:
        raise RequestError(ErrorCode.VALUE, "reboot takes NextState=RESUME|DOWN and Reason=TEXT")
    rebooting.request(
        _node_ids(call, nodes),
        asap=len(nodes) < len(others),
        then=_NEXT_STATES[state],
        reason=pairs.get("reason", ""),
    )
    return 0


def cancel(call: Call, words: list[str]) -> int:
    rebooting.check_may_reboot(call.user)
    if too_late := rebooting.cancel(_node_ids(call, words)):
        message = f"the reboot command has been sent to {hostlist.fold(too_late)} already"
        raise RequestError(ErrorCode.STATE, message)
    return 0


def _node_ids(call: Call, words: list[str]) -> list[int]:
    """ALL is the nodes that take jobs. A login host is always idle, whoever is logged in."""
    if len(words) != 1:
        raise RequestError(ErrorCode.OPTION, "give one list of nodes, or ALL")
    if words[0].upper() == "ALL":
        return [host.id for host in call.config.cluster.hosts]
    by_name = {node.name: pk for pk, node in call.config.nodes.items()}
    names = parse_hosts(words[0])
    if unknown := [name for name in names if name not in by_name]:
        raise RequestError(ErrorCode.HOST, f"Invalid node name specified: {unknown[0]}")
    return [by_name[name] for name in names]
