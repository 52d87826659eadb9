"""The job page's charts of CPU and memory use against the request, in charts.js's format."""

from typing import Any

from scheduling.accounting import usage_samples
from scheduling.core.units import GB, MB, format_count, format_size
from scheduling.models import Attempt


def _chart(used: list[tuple[float, float]], requested: float, unit: str) -> dict[str, Any]:
    # The first sample covers the time from the start.
    _, first_value = used[0]
    points = [{"x": round(x, 1), "y": round(y, 3)} for x, y in [(0, first_value), *used]]
    limit = [{"x": point["x"], "y": requested} for point in (points[0], points[-1])]
    series: list[dict[str, Any]] = [{"label": "Used", "data": points}]
    if requested:
        series.append({"label": "Asked for", "data": limit, "limit": 1})
    return {"type": "line", "x": "seconds", "unit": unit, "series": series}


def usage_charts(attempt: Attempt) -> list[dict[str, Any]]:
    """Return the CPU chart and the memory chart, or nothing if the attempt has no samples."""
    if not (samples := usage_samples.intervals_of(attempt)):
        return []
    scale, unit = (GB, "GB") if attempt.mem_bytes >= 2 * GB else (MB, "MB")
    cores = [(sample.running_seconds, sample.cores) for sample in samples]
    memory = [(sample.running_seconds, sample.mem_bytes / scale) for sample in samples]
    mean = attempt.cpu_seconds / max(attempt.running_seconds, 1)
    peak = format_size(attempt.peak_mem_bytes)
    requested = format_size(attempt.mem_bytes)
    is_idle = attempt.ncpus > 1 and attempt.running_seconds > 300 and mean < attempt.ncpus / 4
    return [
        {
            "name": "cpu-chart",
            "title": "CPU",
            "summary": f"{mean:.1f} of {format_count(attempt.ncpus, 'core')} busy on average",
            "hint": "Most of its cores are idle. Fewer would cost less." if is_idle else "",
            "spec": _chart(cores, attempt.ncpus, "cores"),
        },
        {
            "name": "memory-chart",
            "title": "Memory",
            "summary": f"{peak} of {requested} at the peak",
            "spec": _chart(memory, attempt.mem_bytes / scale, unit),
        },
    ]
