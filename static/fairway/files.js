// Making, moving, deleting and editing files.

import { call, page, refresh } from "./files-calls.js";
import { stopUploads } from "./files-upload.js";

const isDirectory = document.getElementById("listing") !== null;
const nameOf = (path) => path.slice(path.lastIndexOf("/") + 1);
const describe = (paths) => (paths.length === 1 ? nameOf(paths[0]) : `${paths.length} items`);
const visit = (path) => location.assign(`/files/?${new URLSearchParams({ path })}`);

function showError(form, message) {
  const alert = form.querySelector("[role=alert]");
  [alert.textContent, alert.hidden] = [message, !message];
}

// The dialog stays open, with what was typed, until `action` succeeds.
function openDialog(id, what, action) {
  const dialog = document.getElementById(id);
  const form = dialog.querySelector("form");
  const button = form.querySelector("button:not([type])");
  form.reset();
  showError(form, "");
  button.disabled = false;
  dialog.querySelector("[data-what]").textContent = what;
  form.onsubmit = async (event) => {
    event.preventDefault();
    button.disabled = true;
    const handler = form.onsubmit;
    let problem = "";
    await action(form.elements).catch((error) => (problem = error.message));
    if (handler === form.onsubmit) {
      button.disabled = false;
      showError(form, problem);
      if (!problem) dialog.close();
      else if (!dialog.open) dialog.showModal();
    } else if (problem) {
      alert(problem); // The dialog has since been opened for something else.
    }
    if (isDirectory) refresh("listing");
  };
  dialog.showModal();
  return form.elements;
}

// One name is in the dialog's title.
function list(id, paths) {
  const items = paths.map((path) => Object.assign(document.createElement("li"), { textContent: nameOf(path) }));
  document.querySelector(`#${id} [data-names]`).replaceChildren(...(items.length > 1 ? items : []));
}

function chosen(button) {
  const holder = button.closest("tr, header");
  const rows = holder ? [holder] : document.querySelectorAll("tbody tr:has(:checked)");
  return [...rows].map((row) => row.dataset.path);
}

async function move(path, to) {
  try {
    return await call("POST", "move/", {}, { path, to });
  } catch (error) {
    if (error.code !== "exists" || !confirm(`That name is taken. Put ${nameOf(path)} in place of what has it?`)) throw error;
    return call("POST", "move/", {}, { path, to, replace: true });
  }
}

const actions = {
  upload: () => document.getElementById("chooser").click(),
  stop: stopUploads,
  make({ dataset: { kind } }) {
    openDialog("make", kind, async ({ name }) => {
      const body = { path: `${page.dataset.path}/${name.value}`, directory: kind === "directory" };
      const { path } = await call("POST", "", {}, body);
      if (kind === "file") visit(path);
    });
  },
  move(button) {
    const paths = chosen(button);
    const slash = paths.length > 1 ? "/" : ""; // Several can only go into a directory.
    list("move", paths);
    const { to } = openDialog("move", describe(paths), async ({ to }) => {
      for (; paths.length; paths.shift()) {
        const { path } = await move(paths[0], to.value + slash);
        if (!isDirectory) visit(path);
      }
    });
    to.value = slash ? "" : nameOf(paths[0]);
    to.select();
  },
  delete(button) {
    const paths = chosen(button);
    list("delete", paths);
    openDialog("delete", describe(paths), async () => {
      for (; paths.length; paths.shift()) await call("DELETE", "", { path: paths[0], recursive: true });
      if (!isDirectory) visit(`${page.dataset.path}/..`);
    });
  },
};

page.addEventListener("click", ({ target }) => {
  const button = target.closest("[data-do]");
  if (button) actions[button.dataset.do](button);
  if (target.closest("[data-close]")) target.closest("dialog").close();
});

const editor = document.getElementById("editor");
if (editor && !editor.elements.text.readOnly) {
  const { path } = page.dataset;
  const area = editor.elements.text;
  const status = editor.querySelector("[role=status]");
  const conflict = document.getElementById("conflict");
  let [saved, version, isSaving] = [area.defaultValue, editor.dataset.version, false];

  area.addEventListener("input", () => (status.textContent = area.value === saved ? "" : "Not saved yet"));
  editor.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (isSaving) return;
    const text = area.value;
    [isSaving, conflict.hidden] = [true, true];
    showError(editor, "");
    try {
      if (event.submitter?.name === "force") ({ version } = await call("GET", "text/", { path }));
      ({ version } = await call("PUT", "text/", {}, { path, text, version }));
      saved = text;
      status.textContent = area.value === saved ? "Saved" : "Not saved yet";
      refresh("facts");
    } catch (error) {
      showError(editor, error.message);
      conflict.hidden = error.code !== "state";
    }
    isSaving = false;
  });
  document.addEventListener("keydown", (event) => {
    if (event.key !== "s" || !(event.ctrlKey || event.metaKey)) return;
    event.preventDefault();
    editor.requestSubmit();
  });
  addEventListener("beforeunload", (event) => area.value !== saved && event.preventDefault());
}
