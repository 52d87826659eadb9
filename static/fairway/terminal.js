// The terminal's page: it follows the job, and joins xterm.js to a session while the job runs.

import { Session } from "./session.js";

const byId = (id) => document.getElementById(id);
const startRequest = JSON.parse(byId("start-request").textContent);
const isJob = !startRequest.command;

// xterm.js styles itself by <style> elements and style attributes, which the portal's
// Content-Security-Policy forbids. The elements that it makes pass them to the CSSOM instead.
const create = document.createElement.bind(document);
document.createElement = (name, options) => {
  if (name === "style") {
    const sheet = new CSSStyleSheet();
    document.adoptedStyleSheets = [...document.adoptedStyleSheets, sheet];
    return Object.defineProperty(create("template"), "textContent", { set: (rules) => sheet.replaceSync(rules) });
  }
  const element = create(name, options);
  if (name === "span") element.setAttribute = setAttribute;
  return element;
};

function setAttribute(name, value) {
  if (name === "style") this.style.cssText = value;
  else Element.prototype.setAttribute.call(this, name, value);
}

// The screen

const screen = new Terminal({
  fontFamily: getComputedStyle(document.body).getPropertyValue("--mono"),
  fontSize: 14,
  lineHeight: 1.15, // With less, some fonts lose their underscores.
  scrollback: 5000,
  minimumContrastRatio: 4.5,
  theme: { background: "#0d1316", foreground: "#e3e9ec", cursor: "#5fcfc7", selectionBackground: "#2b5f5c" },
});
const fitter = new FitAddon.FitAddon();
const size = () => [screen.rows, screen.cols];
let isReplaying = false; // Old output may ask the terminal questions, which must not be answered again.
let isOver = false; // For this page: the shell has ended, or another page has it.

function openScreen() {
  byId("console").hidden = false;
  screen.loadAddon(fitter);
  screen.open(byId("screen").firstElementChild);
  screen.textarea.setAttribute("aria-describedby", "keys");
  fitter.fit();
  new ResizeObserver(() => fitter.fit()).observe(byId("screen"));
  screen.focus();
}

function type(bytes) {
  const isAnswer = isReplaying && bytes[0] === 0x1b;
  if (!isAnswer && !isOver) session.type(bytes);
}

screen.onData((text) => type(new TextEncoder().encode(text)));
screen.onBinary((text) => type(Uint8Array.from(text, (character) => character.charCodeAt(0))));
screen.onResize(() => session.sendNote({ size: size() }));
screen.attachCustomKeyEventHandler((event) => {
  if (!event.ctrlKey || event.altKey || event.type !== "keydown") return true;
  if (event.key === ",") byId("to-job").focus();
  else if (event.key.toLowerCase() === "c" && screen.hasSelection()) {
    document.execCommand("copy");
    screen.clearSelection();
  } else return true;
  event.preventDefault();
  return false;
});
byId("spoken").onchange = ({ target }) => (screen.options.screenReaderMode = target.checked);

const [words, button] = byId("news").children;

function showNotice(text, action = "") {
  byId("news").hidden = !text;
  byId("news").classList.toggle("info", isOver);
  words.textContent = text;
  button.textContent = action;
  button.hidden = !action;
}

function stop(text, action) {
  isOver = true;
  screen.write("\x1b[?25l"); // No cursor.
  showNotice(text, action);
}

button.onclick = () => {
  isOver = false;
  session.disconnect();
  session.connect();
  screen.focus();
};

// The session

const address = new URL(byId("screen").dataset.url, location);
address.protocol = address.protocol.replace("http", "ws");

const session = new Session(address, {
  begin() {
    screen.write("\x1bc\x1b[?25h"); // A reset, queued after the output that is still to be shown.
    session.sendNote({ start: { ...startRequest, size: size() } });
    session.sendNote({ size: size() });
  },
  greeted: () => showNotice(""),
  note(note) {
    if (note.replay) isReplaying = true;
    if (!("status" in note)) return;
    const how = note.status > 0 ? `, with status ${note.status}` : "";
    stop(`The shell has ended${how}.`, isJob ? "" : "Open another");
    pollIn(0.3);
  },
  output(bytes, done) {
    const endsReplay = isReplaying;
    screen.write(bytes, () => {
      if (endsReplay) isReplaying = false;
      done();
    });
  },
  replaced: () => stop("This terminal is now open in another window.", "Use it here"),
  closed() {
    if (!isOver) showNotice("The connection is lost. Trying again…");
    pollIn(1);
  },
});

// The job

let timer;

function pollIn(seconds) {
  clearTimeout(timer);
  timer = setTimeout(poll, seconds * 1000);
}

// This does not use htmx, whose polling pauses while the page is hidden: a job that starts must be attached to.
async function poll() {
  try {
    const answer = await fetch(byId("status").dataset.url, { signal: AbortSignal.timeout(15000) });
    if (answer.redirected) return location.reload(); // Signed out.
    if (!answer.ok) return pollIn(2);
    byId("status").innerHTML = await answer.text();
  } catch {
    return pollIn(2);
  }
  follow();
}

function follow() {
  const { phase } = byId("status").firstElementChild.dataset;
  if (phase === "ended") {
    byId("end")?.remove();
    byId("another").hidden = false;
    if (!isOver || !button.hidden) stop("The terminal has closed with its job.");
    return;
  }
  if (phase === "running" && !isOver && !session.isConnected) {
    if (!screen.element) openScreen();
    session.connect();
  }
  const isStable = phase === "running" && (isOver ? !button.hidden : session.isGreeted);
  pollIn(isStable ? 15 : 1);
}

// A connection over a network that has changed may be dead without ever closing.
addEventListener("online", () => {
  if (isOver) return;
  session.disconnect();
  pollIn(0);
});

follow();
