// Names and roles that the admin's widgets leave out. They are built late, and with each new row.
function nameWidgets() {
  for (const icon of document.querySelectorAll(".search-label-icon:not([role])")) {
    icon.setAttribute("role", "img");
  }
  for (const box of document.querySelectorAll(".tabular td.delete input:not([aria-label])")) {
    box.setAttribute("aria-label", "Delete");
  }
  for (const select of document.querySelectorAll("select.select2-hidden-accessible")) {
    const name = select.getAttribute("aria-label") || select.labels[0]?.textContent || select.name;
    for (const part of select.nextElementSibling.querySelectorAll("[role]")) {
      part.removeAttribute("aria-labelledby");
      part.setAttribute("aria-label", name);
    }
  }
}
new MutationObserver(nameWidgets).observe(document.body, { childList: true, subtree: true });
nameWidgets();
document.getElementById("searchbar")?.setAttribute("aria-label", "Search");
