// Puts back what a form had after Back, by the names of things and never by their positions.
//
// A browser restores controls by position, even into a page that it has fetched anew and whose rows
// have moved. {% csrf_token %} and autocomplete="off" keep it from that. The form's id is put back
// too, so that the server knows a form that is sent again. A reload keeps only the ticks of lists.
// drafts.js does the same for the forms with a script.

(() => {
  const PAGES_KEPT = 50;
  const DOUBLE_CLICK_MS = 700;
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
  const rendered = new Map(keptForms().map((form) => [form, read(form)]));
  const isSame = (one, other) => JSON.stringify(one) === JSON.stringify(other);
  const editsStored = (form) => find(form, "baseline") !== null;

  // Each value goes with what the page had for it. A new row's defaults are kept too, since one may be the time of day.
  function stateOf(form) {
    const values = [...read(form)]
      .map(([key, value]) => [key, { value, was: rendered.get(form)?.get(key) }])
      .filter(([, { value, was }]) => !isSame(value, was) || !(editsStored(form) || value === false));
    return { user: userOf(form), id: find(form, "form_id")?.value, values: Object.fromEntries(values) };
  }

  // By the tab's history entry. Writing history.state would turn the reload of a POST into a GET.
  const entry = window.navigation?.currentEntry?.key ?? location.href;
  const keptPages = () => JSON.parse(sessionStorage.getItem("forms") ?? "[]");

  function keep() {
    const forms = Object.fromEntries(keptForms().map((form) => [formKey(form), stateOf(form)]));
    const others = keptPages().filter((page) => page.entry !== entry);
    sessionStorage.setItem("forms", JSON.stringify([...others.slice(-PAGES_KEPT), { entry, forms }]));
  }

  function restore(form, kept, isReload) {
    for (const control of controlsOf(form)) {
      const [now, { value, was } = {}] = [valueOf(control), kept.values[controlKey(control)]];
      const isInList = control.matches("table [type=checkbox]") && !editsStored(form);
      if (value === undefined || isSame(value, now) || (isReload && !isInList)) continue;
      if (editsStored(form) && !isSame(was, now)) continue; // What is stored has changed, and is shown.
      setValue(control, value);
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

  addEventListener("pagehide", keep);
  // The second click of a double click would make the browser drop the first answer and its cookies.
  let lastSent = {};
  document.addEventListener("submit", (event) => {
    if (event.defaultPrevented || event.target.method !== "post") return;
    if (event.submitter === lastSent.submitter && event.timeStamp - lastSent.at < DOUBLE_CLICK_MS) return event.preventDefault();
    lastSent = { submitter: event.submitter, at: event.timeStamp };
  });
  addEventListener("pageshow", () => (lastSent = {}));
  window.formState = { holdTicks };

  const arrival = performance.getEntriesByType("navigation")[0]?.type;
  const earlier = (arrival !== "navigate" && keptPages().find((page) => page.entry === entry)?.forms) || {};
  for (const form of keptForms()) {
    const kept = earlier[formKey(form)];
    if (kept?.user === userOf(form)) restore(form, kept, arrival === "reload");
  }
})();
