// Draws each <canvas data-chart="ID"> from the JSON script of that id, which is
//   {type, labels?, series: [{label, data, limit?}], unit?, stacked?, x?: "seconds"}.
// A `limit` is a dashed line, such as what was asked for.

(() => {
  const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
  const pad = (number) => String(Math.floor(number)).padStart(2, "0");
  const clock = (seconds) => `${Math.floor(seconds / 3600)}:${pad((seconds / 60) % 60)}:${pad(seconds % 60)}`;
  // The last tick is where the data ends, which may be right beside the one before.
  const timeTick = (value, n, ticks) => (n > 1 && value - ticks[n - 1].value < 0.9 * (ticks[1].value - ticks[0].value) ? null : clock(value));
  const drawn = new Set();

  function draw(canvas) {
    const spec = JSON.parse(document.getElementById(canvas.dataset.chart).textContent);
    const datasets = spec.series.map(({ label, data, limit }, position) => {
      const tint = colour(limit ? "quiet" : `series-${(position % 6) + 1}`);
      const style = { borderColor: tint, backgroundColor: tint, maxBarThickness: 48 };
      const line = { type: "line", borderWidth: 2, pointRadius: data.length > 1 ? 0 : 3 };
      if (limit) return { label, data, ...style, ...line, borderWidth: 1.5, borderDash: [6, 4], stack: label };
      return { label, data, ...style, ...(spec.type === "line" ? line : {}) };
    });
    const amount = (value) => `${value.toLocaleString("en", { maximumFractionDigits: 2 })} ${spec.unit ?? ""}`;
    const time = spec.x === "seconds" ? { type: "linear", bounds: "data", ticks: { callback: timeTick, maxTicksLimit: 6, includeBounds: false } } : {};
    const callbacks = { label: (item) => `${item.dataset.label}: ${amount(item.parsed.y)}` };
    if (spec.x === "seconds") callbacks.title = ([item]) => clock(item.parsed.x);
    Object.assign(Chart.defaults, { color: colour("quiet"), borderColor: colour("line") });
    Chart.defaults.font.family = getComputedStyle(document.body).fontFamily;
    Chart.getChart(canvas)?.destroy();
    const chart = new Chart(canvas, {
      type: spec.type,
      data: { labels: spec.labels, datasets },
      options: {
        animation: false,
        maintainAspectRatio: false,
        interaction: { mode: "nearest", axis: "x", intersect: false },
        scales: {
          x: { stacked: spec.stacked, grid: { display: false }, ...time },
          y: { stacked: spec.stacked, beginAtZero: true, grace: "5%", title: { display: !!spec.unit, text: spec.unit } },
        },
        plugins: {
          legend: { display: datasets.length > 1, position: "bottom", labels: { boxWidth: 10, boxHeight: 10 } },
          tooltip: { callbacks },
        },
      },
    });
    drawn.add(chart);
  }

  function drawAll(again) {
    for (const chart of drawn) {
      if (!chart.canvas?.isConnected && drawn.delete(chart)) chart.destroy();
    }
    for (const canvas of document.querySelectorAll("canvas[data-chart]")) {
      if (again || !Chart.getChart(canvas)) draw(canvas);
    }
  }

  drawAll(false);
  document.addEventListener("htmx:afterSettle", () => drawAll(false));
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => drawAll(true));
})();
