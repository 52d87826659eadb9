// Only settings that differ are sent, so that a site of any size fits in one request, and what
// another admin has changed meanwhile is not changed back.
document.querySelector("[data-only-changes]")?.addEventListener("formdata", ({ target, formData }) => {
  for (const input of target.querySelectorAll("[data-present]")) {
    if (input.value.trim() === input.dataset.present) formData.delete(input.name);
  }
});

// A running replay's progress is followed in place, so that the keyboard keeps its focus.
const running = document.querySelector("[data-running]");
async function poll() {
  const answer = await fetch(location.href).catch(() => null);
  if (answer?.ok) {
    const now = new DOMParser().parseFromString(await answer.text(), "text/html").querySelector("[data-running]");
    if (!now) return location.reload();
    if (now.textContent !== running.textContent) running.replaceChildren(...now.childNodes);
  }
  setTimeout(poll, 1500);
}
if (running) setTimeout(poll, 1000);
