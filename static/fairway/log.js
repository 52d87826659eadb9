// Shows a program's output as a terminal would leave it, and keeps only the end of it.
// A line that is returned to, as by a progress bar, is replaced by what is written next.

const MAX_LINES = 10_000;
const MAX_CHARACTERS = 1_000_000;
const MAX_LINE_LENGTH = 20_000;
const MAX_RUNS = 200; // The number of differently styled spans in one line.
const CONTROL = /\x1b\[([0-?]*)[ -/]*([@-~])|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|\x1b[ -/]*[0-~]|[\x00-\x08\x0a-\x1f\x7f]/g;
const UNFINISHED = /\x1b(?:\[[0-?]{0,64}|\][^\x07\x1b\n]{0,512}\x1b?|[ -/]?)$/;

export class Log {
  constructor(element) {
    this.element = element;
    this.clear();
  }

  clear() {
    this.element.replaceChildren();
    Object.assign(this, { lines: [], row: 0, returned: false, ink: "", bold: false, held: "", size: 0 });
    this.changed = new Set();
    this.cut = null;
  }

  // Adds a line from Fairway itself, after which the output starts on a new line.
  remark(text) {
    if (this.lines.length) this.changed.add(Object.assign(this.lines.at(-1), { isEnded: true }));
    this.row = this.lines.length;
    Object.assign(this, { ink: "quiet", bold: false, held: "" });
    this.write(`[${text}]\n`);
    this.ink = "";
  }

  write(piece) {
    let text = this.held + piece;
    this.held = text.match(UNFINISHED)?.[0] ?? "";
    text = text.slice(0, text.length - this.held.length);
    let position = 0;
    for (const match of text.matchAll(CONTROL)) {
      this.#print(text.slice(position, match.index));
      this.#applyControl(...match);
      position = match.index + match[0].length;
    }
    this.#print(text.slice(position));
    this.#trim();
    this.#draw();
  }

  get #line() {
    const line = (this.lines[this.row] ??= { runs: [], size: 0 });
    this.changed.add(line);
    return line;
  }

  #grow(line, characters) {
    line.size += characters;
    this.size += characters;
  }

  #erase() {
    const line = this.#line;
    line.runs = [];
    this.#grow(line, -line.size);
  }

  #print(text) {
    if (!text) return;
    if (this.returned) this.#erase();
    this.returned = false;
    if (this.#line.size >= MAX_LINE_LENGTH) this.row = this.lines.length;
    const line = this.#line;
    const style = `${this.ink}${this.bold ? " bold" : ""}`;
    const last = line.runs.at(-1);
    if (last?.style === style || line.runs.length >= MAX_RUNS) last.text += text;
    else line.runs.push({ style, text });
    this.#grow(line, text.length);
  }

  #applyControl(control, numbers, letter) {
    if (control === "\n") {
      this.#line.isEnded = true;
      this.row += 1;
      this.returned = true;
    } else if (control === "\r" || letter === "G") {
      this.returned = true;
    } else if (control === "\b") {
      const line = this.#line;
      const run = line.runs.findLast(({ text }) => text);
      if (run) run.text = run.text.slice(0, -1);
      if (run) this.#grow(line, -1);
    } else if (letter === "A" || letter === "F") {
      this.row = Math.max(this.row - (Number(numbers) || 1), 0);
      this.returned = true;
    } else if (letter === "K" && (this.returned || numbers === "2")) {
      this.#erase();
    } else if (letter === "m") {
      this.#colour(numbers.split(";").map(Number));
    }
  }

  #colour(codes) {
    while (codes.length) {
      const code = codes.shift();
      if (code === 38 || code === 48) codes.splice(0, codes[0] === 5 ? 2 : 4);
      if (code === 0 || code === 38 || code === 39) this.ink = "";
      if (code === 0 || code === 1 || code === 22) this.bold = code === 1;
      if ((code >= 30 && code <= 37) || (code >= 90 && code <= 97)) this.ink = `ink-${code % 10}`;
    }
  }

  #trim() {
    let count = 0;
    while (this.lines.length - count > MAX_LINES || this.size > MAX_CHARACTERS) {
      const line = this.lines[count++];
      this.size -= line.size;
      this.changed.delete(line);
      line.element?.remove();
    }
    this.lines.splice(0, count);
    this.row = Math.max(this.row - count, 0);
    if (count && !this.cut) this.element.prepend((this.cut = span("quiet", "[earlier output not shown]\n")));
  }

  #draw() {
    for (const line of this.changed) {
      line.element ??= this.element.appendChild(span("", ""));
      const runs = line.runs.map(({ style, text }) => (style ? span(style, text) : text));
      line.element.replaceChildren(...runs, line.isEnded || line !== this.lines.at(-1) ? "\n" : "");
    }
    this.changed.clear();
  }
}

const span = (className, textContent) => Object.assign(document.createElement("span"), { className, textContent });
