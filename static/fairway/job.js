// Keeps a job's page up to date with one request at a time. The request names what the page has,
// and the answer has only what differs. The longer nothing changes, the less often it asks.

import { Log } from "./log.js";

const MAX_PAUSE = 8; // Seconds.
const SCROLLING = ".scrolls, .graph, .dense";
const page = document.getElementById("job");
const parts = [...page.querySelectorAll("[data-part]")];
const streams = [...page.querySelectorAll("[data-stream]")].map((card) => ({
  card,
  name: card.dataset.stream,
  log: new Log(card.querySelector("pre")),
}));
let attempt = "";
let minPause = 1;
let pause = 1;

function address() {
  const url = new URL(page.dataset.live, location);
  for (const { dataset } of parts) url.searchParams.set(dataset.part, dataset.stamp);
  for (const { name, offset } of streams) url.searchParams.set(name, offset ?? "");
  url.searchParams.set("attempt", attempt);
  url.searchParams.set("near", page.querySelector("[data-near]")?.dataset.near ?? "");
  return url;
}

function replace(part, { stamp, html }) {
  const selection = getSelection();
  const isInUse = part.matches(":active") || part.querySelector("input:focus");
  if (isInUse || (!selection.isCollapsed && selection.containsNode(part, true))) return false;
  const focused = part.contains(document.activeElement) && document.activeElement.id;
  const scrolled = [...part.querySelectorAll(SCROLLING)].map((box) => [box.scrollLeft, box.scrollTop]);
  part.innerHTML = html;
  part.dataset.stamp = stamp;
  part.querySelectorAll(SCROLLING).forEach((box, position) => box.scrollTo(...(scrolled[position] ?? [0, 0])));
  setTabStop(part, focused);
  if (focused) document.getElementById(focused)?.focus({ preventScroll: true });
  return true;
}

function append(stream, chunk) {
  const { card, log } = stream;
  if (chunk.is_fresh) log.clear();
  if (chunk.skipped) log.remark(`${chunk.skipped} not shown`);
  log.write(chunk.text);
  stream.offset = chunk.offset;
  const labels = { note: chunk.note, path: chunk.path, whose: chunk.task === null ? "" : ` of task ${chunk.task}` };
  for (const [name, text] of Object.entries(labels)) {
    const label = card.querySelector(`.${name}`);
    if (label.textContent !== text) label.textContent = text;
  }
  const link = card.querySelector(".download");
  if (link) Object.assign(link, { hidden: !chunk.offset, search: new URLSearchParams({ path: chunk.path }) });
}

// Applies an update, and returns whether to poll again.
function show(update) {
  const shown = parts.map((part) => !update.parts[part.dataset.part] || replace(part, update.parts[part.dataset.part]));
  for (const stream of streams.filter(({ name }) => update.logs[name])) {
    append(stream, update.logs[stream.name]);
    attempt = update.attempt;
  }
  document.dispatchEvent(new Event("htmx:afterSettle")); // For charts.js.
  pause = minPause = update.pause;
  return update.more || shown.includes(false);
}

const sleep = (seconds) => new Promise((resolve) => setTimeout(resolve, seconds * 1000));
const visible = () => new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));

async function poll() {
  for (;;) {
    while (document.hidden) await visible();
    const response = await fetch(address(), { redirect: "manual" }).catch(() => null);
    if (response?.type === "opaqueredirect") return location.reload(); // The session has ended.
    document.getElementById("offline").hidden = !!response?.ok;
    const update = response?.status === 200 && (await response.json().catch(() => null));
    if (!update) pause = Math.max(Math.min(pause * 1.3, MAX_PAUSE), minPause);
    else if (!show(update)) return;
    await sleep(pause * (0.9 + Math.random() / 5));
  }
}

// The grid is one stop for the Tab key, and arrows move within it.
function setTabStop(part, focused) {
  const cells = [...part.querySelectorAll(".grid a")];
  const stop = cells.find(({ id }) => id === focused) ?? cells.find((cell) => cell.ariaCurrent) ?? cells[0];
  for (const cell of cells) cell.tabIndex = cell === stop ? 0 : -1;
}

page.addEventListener("keydown", (event) => {
  if (!event.target.matches(".grid a") || event.altKey) return;
  const cells = [...event.target.parentNode.children];
  const here = cells.indexOf(event.target);
  const row = cells.filter((cell) => cell.offsetTop === cells[0].offsetTop).length;
  const moves = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -row, ArrowDown: row, Home: -here, End: cells.length - 1 - here };
  const next = cells[here + moves[event.key]];
  if (!next) return;
  event.preventDefault();
  setTabStop(page, next.id);
  next.focus();
});

// The second click of a double click would only get the message that there is nothing left to do.
page.addEventListener("click", (event) => event.detail > 1 && event.target.matches("button") && event.preventDefault());

const pad = (number) => String(Math.floor(number)).padStart(2, "0");
setInterval(() => {
  for (const clock of page.querySelectorAll("[data-seconds]")) {
    clock.zero ??= Date.now() / 1000 - clock.dataset.seconds;
    const seconds = Date.now() / 1000 - clock.zero;
    clock.textContent = [seconds / 3600, (seconds / 60) % 60, seconds % 60].map(pad).join(":");
  }
}, 1000);

const here = page.querySelector(".graph [aria-current]");
if (here) {
  const graph = here.closest(".graph");
  const [box, frame] = [here, graph].map((element) => element.getBoundingClientRect());
  graph.scrollTo(box.right - frame.right + 40, box.bottom - frame.bottom + 40);
}
setTabStop(page);
poll();
