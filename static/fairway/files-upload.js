// Uploads, one file after another, each in parts that take a few seconds.

import { call, page, refresh, token } from "./files-calls.js";

const MIN_PART = 64 << 10;
const PART_MILLISECONDS = 4000;
const MAX_RETRIES = 8;
const ROWS_KEPT = 50;

const panel = document.getElementById("uploads");
const queue = [];
let maxPart = 16 << 20;
let part = 512 << 10;
let answerForAll = "";
let counts = { done: 0, missed: 0 };
let directories = new Set();

const size = (bytes) => {
  const power = Math.min(4, Math.floor(Math.log2(bytes || 1) / 10));
  return `${+(bytes / 1024 ** power).toFixed(1)} ${["B", "KB", "MB", "GB", "TB"][power]}`;
};
const files = (count) => `${count} file${count === 1 ? "" : "s"}`;
const pathOf = (name) => `${page.dataset.path}/${name.replace(/\\(?=x[0-9a-f]{2})/g, "\\x5c")}`;

// `file` is null for a directory. `name` may start with directories, which are made.
function add(file, name) {
  const row = document.getElementById("upload").content.firstElementChild.cloneNode(true);
  const upload = [...crypto.getRandomValues(new Uint8Array(16))].map((n) => n.toString(16).padStart(2, "0")).join("");
  const item = { file, name, row, query: { path: pathOf(name), upload }, control: new AbortController() };
  row.querySelector(".name").textContent = name;
  row.querySelector("button").onclick = () => {
    item.control.abort();
    row.querySelector("[data-note]").textContent = "Cancelled";
  };
  panel.querySelector("ul").append(row);
  panel.hidden = false;
  if (queue.push(item) === 1) work();
  summarise();
}

function summarise() {
  const missed = counts.missed ? `; ${counts.missed} not uploaded` : "";
  panel.querySelector("h2").textContent = queue.length ? `Uploading: ${files(queue.length)} to go` : `Uploaded ${files(counts.done)}${missed}`;
  panel.querySelector("[data-do]").hidden = !queue.length;
}

async function work() {
  [answerForAll, counts, directories] = ["", { done: 0, missed: 0 }, new Set()];
  while (queue.length) {
    const item = queue[0];
    const note = item.row.querySelector("[data-note]");
    try {
      await makeDirectories(item);
      const isSent = !item.file || (await send(item, note));
      note.textContent = isSent ? "Uploaded" : "The old one was kept";
      if (item.file) counts[isSent ? "done" : "missed"]++;
      item.row.className = "done";
    } catch (error) {
      const { aborted } = item.control.signal;
      note.textContent = aborted ? "Cancelled" : error.message;
      item.row.className = aborted ? "done" : "failed";
      counts.missed++;
      if (item.hasBegun) await call("DELETE", "content/", item.query).catch(() => {});
    }
    for (const part of item.row.querySelectorAll("progress, button")) part.remove();
    const done = panel.querySelectorAll(".done");
    if (done.length > ROWS_KEPT) done[0].remove();
    queue.shift();
    summarise();
  }
  refresh("listing");
}

async function makeDirectories({ file, name, control }) {
  const steps = name.split("/");
  for (let count = 1; count <= steps.length - (file ? 1 : 0); count++) {
    const path = pathOf(steps.slice(0, count).join("/"));
    if (directories.has(path)) continue;
    await call("POST", "", {}, { path, directory: true }, control).catch((error) => {
      if (error.code !== "exists") throw error;
    });
    directories.add(path);
  }
}

async function send(item, note) {
  const { file, row, control } = item;
  const onProgress = (loaded) => {
    row.querySelector("progress")?.setAttribute("value", (offset + loaded) / (file.size || 1));
    note.textContent = `${size(offset + loaded)} of ${size(file.size)}`;
  };
  let [offset, replace, retries] = [0, false, 0];
  control.signal.throwIfAborted();
  item.hasBegun = true;
  while (true) {
    const began = performance.now();
    const query = { ...item.query, offset, replace, size: file.size };
    try {
      const answer = await call("PUT", "content/", query, file.slice(offset, offset + part), { signal: control.signal, onProgress });
      if (answer.done) return true;
      const fitting = Math.round(part * Math.min(4, PART_MILLISECONDS / (performance.now() - began)));
      [offset, retries, part] = [answer.received, 0, Math.max(MIN_PART, Math.min(maxPart, fitting))];
    } catch (error) {
      if (control.signal.aborted) throw error;
      if (error.code === "exists" && !replace) {
        if (!(await mayReplace(item.name))) return false;
        [offset, replace] = [0, true];
      } else if (error.status === 413 && part > MIN_PART) {
        part = maxPart = Math.max(MIN_PART, part >> 1); // A proxy's limit.
      } else if ([0, 429, 502, 503, 504].includes(error.status) && retries < MAX_RETRIES) {
        await file.slice(0, 1).arrayBuffer(); // Throws if the file itself has changed or gone.
        note.textContent = `${error.message} Trying again…`;
        part = Math.max(MIN_PART, part >> 1);
        await new Promise((resolve) => setTimeout(resolve, Math.min(15, 2 ** retries++) * 1000));
      } else {
        throw error;
      }
    }
  }
}

async function mayReplace(name) {
  if (answerForAll) return answerForAll === "replace";
  const dialog = document.getElementById("replace");
  const form = dialog.querySelector("form");
  dialog.querySelector("[data-what]").textContent = name;
  dialog.returnValue = "keep";
  form.reset();
  form.elements.all.closest("p").hidden = queue.length < 2;
  dialog.showModal();
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  if (form.elements.all.checked) answerForAll = dialog.returnValue;
  return dialog.returnValue === "replace";
}

async function addDropped(entry) {
  const name = entry.fullPath.slice(1);
  const result = (method, owner) => new Promise((resolve, reject) => method.call(owner, resolve, reject));
  try {
    if (entry.isFile) return add(await result(entry.file, entry), name);
    const reader = entry.createReader();
    let [batch, isEmpty] = [[], true];
    while ((batch = await result(reader.readEntries, reader)).length) {
      isEmpty = false;
      for (const child of batch) await addDropped(child);
    }
    if (isEmpty) add(null, name);
  } catch {
    const row = Object.assign(document.createElement("li"), { textContent: `${name} cannot be read on this computer.` });
    panel.querySelector("ul").append(row);
    panel.hidden = false;
    counts.missed++;
    summarise();
  }
}

export function stopUploads() {
  for (const item of queue) item.control.abort();
}

if (panel) {
  const hasFiles = (event) => event.dataTransfer.types.includes("Files");
  document.getElementById("chooser").addEventListener("change", ({ target }) => {
    for (const file of target.files) add(file, file.name);
    target.value = "";
  });
  document.addEventListener("dragover", (event) => {
    if (!hasFiles(event)) return;
    event.preventDefault();
    page.classList.add("dropping");
  });
  document.addEventListener("dragleave", (event) => event.relatedTarget || page.classList.remove("dropping"));
  document.addEventListener("drop", (event) => {
    if (!hasFiles(event)) return;
    event.preventDefault();
    page.classList.remove("dropping");
    for (const item of event.dataTransfer.items) {
      const [entry, file] = [item.webkitGetAsEntry(), item.getAsFile()];
      if (entry?.isDirectory) addDropped(entry);
      else if (file) add(file, file.name);
    }
  });
  addEventListener("beforeunload", (event) => queue.length && event.preventDefault());
  addEventListener("pagehide", () => {
    if (!queue.length) return;
    const options = { method: "DELETE", keepalive: true, headers: { "X-CSRFToken": token() } };
    fetch(`/files/do/content/?${new URLSearchParams(queue[0].query)}`, options);
    stopUploads();
  });
}
