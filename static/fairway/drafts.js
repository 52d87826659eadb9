// Keeps what is typed into a form that has `data-draft`, whose value is the user's name.
//
// It is stored with the tab's history entry, so it is there again after Back or a reload. So are
// the hidden fields, by which the server knows a form that is stale or is sent again. And the
// form is sent only after a check that the server answers and that the user is still signed in.

(() => {
  const PAUSE_MS = 500; // Browsers limit how often history may be written.
  const form = document.querySelector("[data-draft]");
  const controls = [...form.elements].filter(({ name }) => name && name !== "csrfmiddlewaretoken");
  const label = ({ name, type, value }) => (type === "checkbox" ? `${name}=${value}` : name);
  let [timer, isChecking, maySend] = [0, false, false];

  function saveDraft() {
    const typed = controls.map((control) => [label(control), control.type === "checkbox" ? control.checked : control.value]);
    history.replaceState({ ...history.state, user: form.dataset.draft, typed: new Map(typed) }, "");
  }

  function restore(typed) {
    for (const control of controls.filter((control) => typed.has(label(control)))) {
      const value = typed.get(label(control));
      if (control.options && ![...control.options].some((option) => option.value === value)) control.add(new Option(value, value));
      control[control.type === "checkbox" ? "checked" : "value"] = value;
      if (value) control.closest("details")?.setAttribute("open", "");
    }
  }

  async function obstacle() {
    const response = await fetch("/signed-in/", { redirect: "manual" }).catch(() => null);
    if (response?.type === "opaqueredirect") return "signed-out";
    return response?.ok ? "" : "away";
  }

  form.addEventListener("submit", async (event) => {
    if (maySend) return;
    event.preventDefault();
    if (isChecking) return;
    saveDraft();
    isChecking = true;
    const problem = await obstacle();
    isChecking = false;
    for (const notice of form.querySelectorAll("[data-obstacle]")) {
      notice.hidden = notice.dataset.obstacle !== problem;
      if (!notice.hidden) notice.scrollIntoView({ block: "nearest" });
    }
    maySend = !problem;
    if (maySend) form.requestSubmit(event.submitter);
    maySend = false;
  });
  form.addEventListener("input", () => {
    clearTimeout(timer);
    timer = setTimeout(saveDraft, PAUSE_MS);
  });
  addEventListener("beforeunload", () => void (timer && saveDraft()));
  // A link to this page asks for a fresh one, even if the browser reuses the entry.
  const isReturn = performance.getEntriesByType("navigation")[0]?.type !== "navigate";
  if (isReturn && history.state?.user === form.dataset.draft) restore(history.state.typed);
})();
