// Only a secure page may write to the clipboard. On any other, the text is left selected.
document.addEventListener("click", async ({ target }) => {
  if (!target.dataset.copies) return;
  const text = document.getElementById(target.dataset.copies);
  const status = target.parentElement.querySelector("[role=status]");
  for (const other of document.querySelectorAll("#scripts [role=status]")) other.textContent = "";
  try {
    await navigator.clipboard.writeText(text.textContent);
    status.textContent = "Copied";
  } catch {
    getSelection().selectAllChildren(text);
    status.textContent = "Selected: now copy it";
  }
});
