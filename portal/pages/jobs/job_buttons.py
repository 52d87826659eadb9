"""Which buttons a job, or one of its tasks, has on its page. The verbs are job_actions.py's."""

from typing import TYPE_CHECKING, NamedTuple

from scheduling.config import cluster_config
from scheduling.core import states
from scheduling.core.states import State
from scheduling.lifecycle import migration

if TYPE_CHECKING:
    from portal.pages.jobs.job_page_context import JobPageContext


class Button(NamedTuple):
    verb: str
    label: str
    question: str = ""


def _may_resume(page_context: "JobPageContext") -> bool:
    running = (page_context.task or page_context.job).attempts.filter(ended_at=None)
    return page_context.user.is_superuser or running.exclude(suspended_by="admin").exists()


def offered(
    page_context: "JobPageContext", live: list[tuple[str, str]], noun: str, has_run: bool
) -> list[Button]:
    """Those that apply to tasks with these states and holds."""
    now, spec, config = (
        {state for state, _ in live},
        page_context.job.spec,
        cluster_config.current(),
    )
    if spec.imported:
        return []
    kinds = "uos" if page_context.user.is_superuser else "u"
    is_held = any(kind in holds for _, holds in live for kind in kinds)
    waits = any(state in states.WAITING and not holds for state, holds in live)
    runs, may_rerun = State.RUNNING in now, spec.rerunnable and not spec.interactive
    is_single = noun == "task" or not page_context.job.array
    saves = (
        runs and page_context.attempt and migration.checkpointing_of(page_context.attempt, config)
    )
    loss = "It goes on from its checkpoint." if saves else "It starts from the beginning."
    has_failed = (
        page_context.task and page_context.task.state == State.FAILED and not spec.interactive
    )
    again = Button(
        "rerun-failed" if has_failed else "requeue",
        "Run again",
        f"Run this {noun} again? What it prints is added to its output files.",
    )
    offers = {
        Button("hold", "Hold"): waits,
        Button("release", "Release"): is_held,
        Button("clear-error", "Clear the error"): State.ERROR in now,
        Button("suspend", "Suspend"): runs and not spec.interactive,
        Button("resume", "Resume"): State.SUSPENDED in now and _may_resume(page_context),
        Button("checkpoint", "Checkpoint"): saves,
        Button("migrate", "Migrate", f"Move this {noun} to other nodes? {loss}"): (
            saves and may_rerun and is_single and len(config.nodes) > 1
        ),
        Button("requeue", "Requeue", f"Stop this {noun} and queue it again? {loss}"): (
            runs and may_rerun and is_single
        ),
        again: not live and has_run and (may_rerun or has_failed),
        Button("cancel", f"Cancel {noun}", f"Cancel this {noun}?"): now - {State.EXITING},
    }
    return [button for button, applies in offers.items() if applies]
