// Keeps the composer's form and script in step. The server reads and writes all directives.
//
// The hidden field `shown` has the fields as they were when they last agreed with the script.
// The server writes those that differ from it, at a check or at submission, so nothing that is
// typed depends on an answer having come.

(() => {
  const PAUSE_MS = 300;
  const MAX_LINES = 3000; // A longer script is edited without numbers and tints.
  const MAX_BYTES = 4 * 1024 * 1024;
  const byId = (id) => document.getElementById(id);
  const form = byId("composer");
  const [script, lines, preview] = [byId("id_script"), form.querySelector(".lines"), byId("preview")];
  const controls = (name) => [...form.querySelectorAll(`[name="${name}"]`)];
  const make = (tag, className, textContent) => Object.assign(document.createElement(tag), { className, textContent });
  let [edits, timer, isChecking, wrongLines] = [0, 0, false, []];

  function paint() {
    const rows = script.value.split("\n");
    const kind = (row, n) => (wrongLines.includes(n + 1) ? "wrong" : /^\s*#(PBS|SBATCH|\$)\s/i.test(row) ? "directive" : "");
    lines.replaceChildren(...(rows.length > MAX_LINES ? [] : rows.map((row, n) => make("div", kind(row, n), row))));
  }

  function valueOf(name) {
    const all = controls(name);
    if (all[0].type !== "checkbox") return all[0].value;
    return all.filter((box) => box.checked).map((box) => box.value).sort().join("");
  }

  function setValue(name, value) {
    for (const control of controls(name)) {
      if (control.type === "checkbox") control.checked = value.includes(control.value);
      else {
        if (control.options && ![...control.options].some((option) => option.value === value)) control.add(new Option(value, value));
        control.value = value;
      }
      if (value) control.closest("details")?.setAttribute("open", "");
    }
  }

  function setScript(text) {
    const [old, caret] = [script.value, script.selectionStart];
    if (text === old) return;
    const moved = text.startsWith(old.slice(0, caret)) ? caret : caret + text.length - old.length;
    script.value = text;
    script.setSelectionRange(moved, moved);
  }

  function showRefusals(refused) {
    for (const list of form.querySelectorAll(".errorlist")) list.remove();
    for (const control of form.querySelectorAll("[aria-invalid]")) control.removeAttribute("aria-invalid");
    for (const [name, why] of Object.entries(refused)) {
      const [control] = controls(name);
      const list = Object.assign(make("ul", "errorlist", ""), { id: `id_${name}_error`, ariaLive: "polite" });
      list.append(make("li", "", why));
      control.setAttribute("aria-invalid", "true");
      control.setAttribute("aria-errormessage", list.id);
      (control.closest(".field") ?? byId("dialect-errors")).append(list);
      control.closest("details")?.setAttribute("open", "");
    }
  }

  function showNotes(notes) {
    byId("notes").replaceChildren(...notes.map((note) => make("p", "notice", note)));
  }

  function applyAnswer(answer) {
    if (answer.fields) {
      const shown = JSON.parse(byId("id_shown").value || "{}");
      delete shown.replaced;
      setScript(answer.script);
      for (const [name, value] of Object.entries(answer.fields)) {
        const [control] = controls(name);
        // A refused value stays for the user to correct, unless the script has since changed that field.
        if (name in answer.refused && value === shown[name]) continue;
        delete answer.refused[name];
        // "1gb" does not turn into "1GB" under the user's hands.
        if (control.type === "text" && control === document.activeElement && control.value !== shown[name]) shown[name] = control.value;
        else if (valueOf(name) !== (shown[name] = value)) setValue(name, value);
      }
      byId("id_shown").value = JSON.stringify(shown);
      if (answer.notes.length) showNotes(answer.notes);
    }
    wrongLines = answer.lines;
    showRefusals(answer.refused);
    preview.innerHTML = answer.html;
    paint();
  }

  async function check() {
    if (isChecking) return;
    const asked = edits;
    isChecking = true;
    try {
      const body = new FormData(form);
      body.delete("form_id"); // A check changes nothing, so the server need not note it.
      const response = await fetch(form.dataset.check, { method: "POST", body });
      const answer = await response.json();
      if (asked === edits) applyAnswer(answer); // An answer about older text is of no use.
    } catch {
      preview.replaceChildren(make("p", "notice", "The job could not be checked just now. If you were signed out, sign in again in another tab; what you typed stays here."));
    }
    isChecking = false;
    if (asked === edits) preview.ariaBusy = "false";
    else checkSoon();
  }

  function checkSoon() {
    preview.ariaBusy = "true";
    clearTimeout(timer);
    timer = setTimeout(check, PAUSE_MS);
  }

  function edited() {
    edits += 1;
    checkSoon();
  }

  // Fields that were written into the starter script also go into the script that replaces it, unless that sets them.
  function carryFieldsOver() {
    const shown = JSON.parse(byId("id_shown").value || "{}");
    byId("id_shown").value = JSON.stringify({ ...shown, replaced: true });
  }

  async function open(file) {
    if (!file) return;
    if (file.size > MAX_BYTES) return showNotes([`${file.name} was not opened: a script may be 4 MB at most.`]);
    const wasStarter = starter.isUntouched();
    try {
      script.value = new TextDecoder("utf-8", { fatal: true }).decode(await file.arrayBuffer());
    } catch {
      return showNotes([`${file.name} was not opened: it is not text in the UTF-8 encoding.`]);
    }
    if (wasStarter) carryFieldsOver();
    showNotes([]);
    script.dispatchEvent(new Event("input", { bubbles: true }));
  }

  form.addEventListener("input", ({ target }) => {
    if (target === script) paint();
    if (target.name) edited();
  });
  // Enter in a field would start a job that is still being written.
  form.addEventListener("keydown", (event) => {
    if (event.key !== "Enter") return;
    if (event.ctrlKey || event.metaKey) form.requestSubmit();
    else if (event.target.matches("input:not([type=file])")) event.preventDefault();
  });
  byId("upload").addEventListener("change", ({ target }) => open(target.files[0]).then(() => (target.value = "")));
  script.addEventListener("starterreplaced", carryFieldsOver);
  script.addEventListener("drop", (event) => {
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    open(event.dataTransfer.files[0]);
  });
  byId("add-dependency").addEventListener("click", () => {
    const [field, job] = [byId("id_dependencies"), byId("recent").value];
    if (!job) return byId("recent").focus();
    field.value = [field.value.trim(), `${byId("outcome").value}:${job}`].filter(Boolean).join(",");
    byId("recent").value = "";
    field.dispatchEvent(new Event("input", { bubbles: true }));
  });
  preview.addEventListener("click", (event) => {
    const number = Number(event.target.dataset.line);
    if (!number) return;
    event.preventDefault();
    const rows = script.value.split("\n").slice(0, number);
    const end = rows.join("\n").length;
    script.focus();
    script.setSelectionRange(end - rows.at(-1).length, end);
    lines.children[number - 1]?.scrollIntoView({ block: "nearest" });
  });
  // After Back, the browser or drafts.js has by now put back what was typed.
  addEventListener("pageshow", () => {
    paint();
    preview.ariaBusy = "true";
    edits += 1;
    check();
  });
})();
