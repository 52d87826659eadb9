// What every page does. Pages may have no inline script, so they ask for these by attributes.

const isPolling = (element) => (element.getAttribute("hx-trigger") ?? "").includes("every");

// A refresh must not take away what the user is in the middle of.
function isInUse(element) {
  const selection = getSelection();
  return (
    element.querySelector(":focus-visible, input:checked:not([checked])") ||
    (!selection.isCollapsed && selection.containsNode(element, true))
  );
}

document.addEventListener("htmx:beforeRequest", (event) => {
  const element = event.detail.elt;
  if (isPolling(element) && (document.hidden || ("calm" in element.dataset && isInUse(element)))) {
    event.preventDefault();
  }
});

document.addEventListener("htmx:afterRequest", (event) => {
  const status = event.detail.xhr.status;
  if (isPolling(event.detail.elt)) document.getElementById("offline").hidden = status > 0 && status < 500;
});

// A job may be ticked while a refresh is on its way.
let putTicksBack = () => {};
document.addEventListener("htmx:beforeSwap", () => (putTicksBack = formState.holdTicks()));
document.addEventListener("htmx:afterSwap", () => putTicksBack());

// Signing in again, as in another tab, changes the cookie that a form's token must match.
document.addEventListener("formdata", ({ formData }) => {
  const token = document.cookie.match(/(?:^|; )csrftoken=(\w+)/)?.[1];
  if (token && formData.has("csrfmiddlewaretoken")) formData.set("csrfmiddlewaretoken", token);
});

document.addEventListener("click", (event) => {
  const button = event.target.closest("[data-confirm]");
  const ticked = button?.form?.querySelectorAll("[data-title]:checked") ?? [];
  const question = button && [button.dataset.confirm, ...[...ticked].map(({ dataset }) => dataset.title)].join("\n");
  if (event.target.closest("[data-prints]")) print();
  if (question && !confirm(question)) event.preventDefault();
});

// Enter on a list's tick would press whichever of its buttons comes first.
document.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && event.target.matches("table [type=checkbox]")) event.preventDefault();
});

document.addEventListener("change", ({ target }) => {
  if ("submits" in target.dataset) target.form.requestSubmit();
  if ("ticks" in target.dataset) {
    for (const box of target.form.querySelectorAll(`[name="${target.dataset.ticks}"]`)) box.checked = target.checked;
  }
});
