// Puts back what a form had after Back, by the names of things and never by their positions.
//
// A browser restores controls by position, even into a page that it has fetched anew and whose rows
// have moved. {% csrf_token %} and autocomplete="off" keep it from that. The form's id is put back
// too, so that the server knows a form that is sent again. A reload keeps only the ticks of lists.
// drafts.js does the same for the forms with a script.

window.formState = (() => {
  const NOT_KEPT = ["hidden", "password", "file", "submit", "button"];
  const isTick = ({ type }) => type === "checkbox" || type === "radio";
  const find = (form, name) => form.querySelector(`[name="${name}"]`);
  const userOf = (form) => form.dataset.keptFor ?? find(form, "form_id")?.dataset.user;
  const keptForms = () => [...document.forms].filter((form) => userOf(form) !== undefined && !("draft" in form.dataset));
  const controlsOf = (form) => [...form.querySelectorAll("input[name], select[name], textarea[name]")].filter(({ type }) => !NOT_KEPT.includes(type));

  // Several forms of a page may share an address, and are then told apart by their buttons.
  function formKey(form) {
    const buttons = form.matches("[id]") ? [] : [...form.querySelectorAll("button[name]")].filter((button) => !button.closest("[hx-get]"));
    return [form.getAttribute("id"), form.getAttribute("action"), ...buttons.map(({ name }) => name)].join(" ");
  }

  // A row of one of the admin's inlines is known by its primary key.
  function controlKey(control) {
    const name = control.name.replace(/^(.+)-\d+-/, (prefix, set) => {
      const pk = find(control.form, `${prefix}id`)?.value;
      return pk ? `${set}:${pk}-` : prefix;
    });
    return isTick(control) ? `${name}=${control.value}` : name;
  }

  function valueOf(control) {
    if (isTick(control)) return control.checked;
    if (!control.options) return control.value;
    // In the admin's pair of lists, all that is in the second is chosen.
    const chosen = control.matches(".filtered") ? control.options : control.selectedOptions;
    return [...chosen].map(({ value, text }) => [value, text]);
  }

  function setValue(control, value) {
    if (isTick(control)) control.checked = value;
    else if (!control.options) control.value = value;
    else {
      const wanted = new Map(value);
      for (const option of control.options) option.selected = wanted.delete(option.value);
      for (const [key, text] of wanted) control.add(new Option(text, key, false, true));
    }
  }

  const read = (form) => new Map(controlsOf(form).map((control) => [controlKey(control), valueOf(control)]));
  const rendered = new Map(keptForms().map((form) => [formKey(form), read(form)]));

  function keep() {
    const entries = keptForms().map((form) => {
      const key = formKey(form);
      return [key, { user: userOf(form), id: find(form, "form_id")?.value, values: read(form), rendered: rendered.get(key) }];
    });
    history.replaceState({ ...history.state, forms: new Map(entries) }, "");
  }

  function restore(form, kept, isReload) {
    const now = rendered.get(formKey(form));
    // A form that edits stored values shows what is stored now, wherever that has changed.
    const isCurrent = (key) => !find(form, "baseline") || String(kept.rendered?.get(key)) === String(now.get(key));
    for (const control of controlsOf(form)) {
      const key = controlKey(control);
      const isInList = control.matches("table [type=checkbox]") && !find(form, "baseline");
      if (!kept.values.has(key) || !isCurrent(key) || (isReload && !isInList)) continue;
      if (String(kept.values.get(key)) === String(now.get(key))) continue;
      setValue(control, kept.values.get(key));
      // The admin's list counts and marks its ticked rows.
      if (isInList) addEventListener("load", () => control.dispatchEvent(new Event("change", { bubbles: true })));
    }
    if (kept.id && !isReload) find(form, "form_id").value = kept.id;
  }

  // For a list that is fetched anew. Call the result once the new rows are in the page.
  function holdTicks() {
    const boxes = () => [...document.querySelectorAll("table [type=checkbox][name]")];
    const ticked = new Set(boxes().filter(({ checked }) => checked).map(controlKey));
    return () => {
      for (const box of boxes()) box.checked = ticked.has(controlKey(box));
    };
  }

  const arrival = performance.getEntriesByType("navigation")[0]?.type;
  for (const form of arrival === "navigate" ? [] : keptForms()) {
    const kept = history.state?.forms?.get(formKey(form));
    if (kept?.user === userOf(form)) restore(form, kept, arrival === "reload");
  }
  // What is written to history later than this, as at pagehide, may be lost.
  addEventListener("beforeunload", keep);
  document.addEventListener("submit", keep);
  return { holdTicks };
})();
