"""The faults. Each is counted when it happens, so a crash that is only planned does not count."""

import time

from nodes.agent.protocol import SILENCE_SECONDS
from tests.simulation.processes import PlannedCrash


def _planned_crash(world):
    commits_first = world.random.choice((0, 0, 1, 2, 4))
    return PlannedCrash(commits_first, world.random.choice(("before", "after")))


def _any_connection(world):
    """Choose one of the leader's connections, if possible with messages on their way, or None."""
    connections = world.leader.links.open_connections if world.leader.links else []
    busy = [each for each in connections if each.to_node or each.to_leader]
    return world.random.choice(busy or connections or [None])


def _any_node(world):
    nodes = list(world.nodes.values())
    return world.random.choice([node for node in nodes if node.runs] or nodes or [None])


# Processes


def crash_loop(world):
    world.leader.process.planned_crash = _planned_crash(world)


def crash_command(world):
    world.random.choice(world.workers).planned_crash = _planned_crash(world)


def fail_over(world):
    if world.leader.scheduler:
        world.count_fault("failover")
        world.depose_leader()


def wake_deposed_leader(world):
    for old in world.old_leaders:
        if old.scheduler:
            world.count_fault("a deposed leader goes on")
            world.run_deposed_pass(old)


# Messages


def break_link(world):
    """Deliver some of the messages that are on their way, and lose the others."""
    if connection := _any_connection(world):
        world.leader.links.exchange(connection.node.id, limit=world.random.randrange(3))
        connection.cut(world.random.choice((0, 0, SILENCE_SECONDS)))
        world.count_fault("messages lost", f"on node {connection.node.id}")


def repeat_message(world):
    if connection := _any_connection(world):
        streams = [stream for stream in (connection.to_node, connection.to_leader) if stream]
        if streams and world.random.choice(streams).repeat(world.random):
            world.count_fault("message repeated", f"on node {connection.node.id}")


def delay_messages(world):
    if connection := _any_connection(world):
        direction = world.random.choice(("to_node", "to_leader"))
        seconds = world.random.choice((1, 5, SILENCE_SECONDS - 5))
        getattr(connection, direction).delayed_until = time.monotonic() + seconds
        world.count_fault("messages delayed", f"{direction} {connection.node.id}, {seconds} s")


# Nodes


def cut_off_node(world):
    if node := _any_node(world):
        seconds = world.random.choice((10, 80, 150, 600))
        node.cut_off_until = max(node.cut_off_until, time.monotonic() + seconds)
        if node.connection:
            node.connection.cut(noticed_after_seconds=SILENCE_SECONDS)
        world.count_fault("node cut off", f"{node.id}, for {seconds} s")


def reboot_node(world):
    if node := _any_node(world):
        keeps_spool = world.random.random() < 0.6
        node.restart(keeps_spool)
        world.count_fault("node rebooted", f"{node.id}, {'with' if keeps_spool else 'no'} spool")


def fail_launch(world):
    if node := _any_node(world):
        failures = (
            {"cause": "node", "message": "its prolog failed", "drain": "the prolog failed"},
            {"cause": "launch", "message": "its directory is missing"},
        )
        node.launch_failure = world.random.choice(failures)
        node.on_launch_failure = lambda: world.count_fault("launch fails", f"on node {node.id}")


# Clocks


def step_clock(world):
    """Step the controller's clock. The nodes' clocks stay as they were, or are stepped with it."""
    seconds = world.random.choice((2, 45, 900, 7200)) * world.random.choice((1, -1))
    for job in world.records.jobs.values():
        if job.not_before <= time.time():  # A start time that has come stays so.
            job.not_before = 0
    world.clocks.step_wall_clock(seconds)
    if world.random.random() < 0.5:
        for node in world.nodes.values():
            node.clock_error_seconds -= seconds
    world.count_fault(f"clock steps {'forward' if seconds > 0 else 'back'}", f"{seconds} s")


def skew_node_clock(world):
    if node := _any_node(world):
        node.clock_error_seconds = world.random.choice((-3600, -20, -1, 1, 20, 3600))
        world.count_fault("node's clock skewed", f"{node.id}, {node.clock_error_seconds} s")


# Each fault, and how often it is chosen.
FAULTS = {
    crash_loop: 4,
    crash_command: 4,
    fail_over: 1.5,
    wake_deposed_leader: 3,
    break_link: 4,
    repeat_message: 4,
    delay_messages: 3,
    cut_off_node: 2,
    reboot_node: 2,
    fail_launch: 1,
    step_clock: 2,
    skew_node_clock: 1,
}


def inject_fault(world):
    fault = world.choose(FAULTS)
    fault(world)


def heal(world):
    """End the faults that last. Clocks stay wrong, which must keep no job from finishing."""
    for process in (world.leader.process, *world.workers):
        process.planned_crash = None
    for node in world.nodes.values():
        node.cut_off_until = min(node.cut_off_until, time.monotonic())
        node.launch_failure = None
