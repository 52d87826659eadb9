// A script that is pasted or dropped takes the place of a starter that nobody has edited.
//
// Below the starter's command, the script's own directives would be ignored. Directives that the
// form's fields have written do not count as edits.

window.starter = (() => {
  const script = document.querySelector("[data-starter]");
  const DIRECTIVE = /^\s*#(PBS|SBATCH|\$)\s/im;
  const commandsOf = (text) => text.split("\n").filter((line) => line.trim() && !DIRECTIVE.test(line));
  const isUntouched = () => String(commandsOf(script.value)) === String(commandsOf(script.dataset.starter));

  function offer(event, given) {
    const text = (given ?? "").replace(/^\ufeff/, "");
    const isWhole = text.trimStart().startsWith("#!") || DIRECTIVE.test(text);
    if (!isUntouched() || !(isWhole || text.trim().includes("\n"))) return;
    event.preventDefault();
    if (isWhole) script.dispatchEvent(new Event("starterreplaced"));
    // Mere commands take the place of the starter's command, and keep what is above it.
    const start = isWhole ? 0 : script.value.indexOf(commandsOf(script.dataset.starter).at(-1));
    script.setRangeText(isWhole ? text.trimStart() : text, start, script.value.length, "end");
    script.focus();
    script.dispatchEvent(new Event("input", { bubbles: true }));
  }

  script.addEventListener("paste", (event) => offer(event, event.clipboardData?.getData("text/plain")));
  script.addEventListener("drop", (event) => event.dataTransfer.files.length || offer(event, event.dataTransfer.getData("text/plain")));
  script.addEventListener("beforeinput", (event) => offer(event, event.data)); // Phones paste in this way.
  return { isUntouched };
})();
