"""An attempt's use against its request, in the form that charts.js draws."""

from typing import Any

from scheduling.accounting import usage_samples
from scheduling.core.units import GB, MB, counted, size_text
from scheduling.models import Attempt


def _chart(used: list[tuple[float, float]], asked: float, unit: str) -> dict[str, Any]:
    # The first sample covers the time from the start.
    points = [{"x": round(x, 1), "y": round(y, 3)} for x, y in [(0, used[0][1]), *used]]
    limit = [{"x": point["x"], "y": asked} for point in (points[0], points[-1])]
    series = [{"label": "Used", "data": points}, {"label": "Asked for", "data": limit, "limit": 1}]
    return {"type": "line", "x": "seconds", "unit": unit, "series": series[: 1 + bool(asked)]}


def of(attempt: Attempt) -> list[dict[str, Any]]:
    if not (uses := usage_samples.of(attempt)):
        return []
    scale, unit = (GB, "GB") if attempt.mem_bytes >= 2 * GB else (MB, "MB")
    cores = [(use.running_seconds, use.cores) for use in uses]
    memory = [(use.running_seconds, use.mem_bytes / scale) for use in uses]
    mean = attempt.cpu_seconds / max(attempt.running_seconds, 1)
    peak, asked = size_text(attempt.peak_mem_bytes), size_text(attempt.mem_bytes)
    is_idle = attempt.ncpus > 1 and attempt.running_seconds > 300 and mean < attempt.ncpus / 4
    return [
        {
            "name": "cpu-chart",
            "title": "CPU",
            "summary": f"{mean:.1f} of {counted(attempt.ncpus, 'core')} busy on average",
            "hint": "Most of its cores are idle. Fewer would cost less." * is_idle,
            "spec": _chart(cores, attempt.ncpus, "cores"),
        },
        {
            "name": "memory-chart",
            "title": "Memory",
            "summary": f"{peak} of {asked} at the peak",
            "spec": _chart(memory, attempt.mem_bytes / scale, unit),
        },
    ]
