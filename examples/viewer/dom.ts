/// <reference lib="dom" />
/// <reference lib="dom.iterable" />

const PAGE_ROWS = 200;
/** Control, invisible and direction-changing characters, which could make a text look like another. */
const HIDDEN = /[\p{Cc}\p{Cf}\p{Cs}\p{Zl}\p{Zp}]/gu;

/** The one way in which this page makes elements. A string becomes a text node, so a file cannot add markup. */
export function element<Tag extends keyof HTMLElementTagNameMap>(
  tag: Tag,
  className: string,
  ...children: (Node | string)[]
): HTMLElementTagNameMap[Tag] {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children.map((child) => typeof child === "string" ? visible(child) : child));
  return made;
}

/** `text` with its hidden characters spelt out, except for those in `kept`. */
export function visible(text: string, kept = ""): string {
  const spell = (unit: string): string => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return text.replace(HIDDEN, (found) => kept.includes(found) ? found : found.split("").map(spell).join(""));
}

export function button(label: string, onclick: () => void): HTMLButtonElement {
  return Object.assign(element("button", "", label), { type: "button", onclick });
}

export function byId<T extends HTMLElement>(id: string): T {
  return document.getElementById(id) as T;
}

/** Rows for the first `items`, and a button that adds the next ones and moves the focus there. */
export function paged<T>(items: readonly T[], rowOf: (item: T) => HTMLElement): HTMLElement {
  let shown = 0;
  const more = button("", () => {
    const [first] = addPage();
    (first.querySelector("summary") ?? first).focus();
  });
  function addPage(): HTMLElement[] {
    const rows = items.slice(shown, shown += PAGE_ROWS).map(rowOf);
    more.before(...rows);
    more.textContent = `Show more (${number(items.length - shown)} left)`;
    if (shown >= items.length) more.remove();
    return rows;
  }
  const list = element("div", "", Object.assign(more, { className: "more" }));
  addPage();
  return list;
}

/** An integer with all its digits, and any other number with six. One that rounds to an integer keeps its zeros. */
export function number(value: number | bigint): string {
  return typeof value === "bigint" || Number.isSafeInteger(value)
    ? value.toLocaleString("en")
    : value.toPrecision(6).replace(/(\.\d*[1-9])0+(?=e|$)/, "$1");
}

export function counted(count: number, noun: string): string {
  return `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
}

export function size(byteLength: number): string {
  const rounded = Number(byteLength.toPrecision(3));
  const power = Math.min(4, Math.floor(Math.log10(rounded || 1) / 3));
  return `${number(rounded / 1000 ** power)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

/** The start of a text that may be too long to lay out. */
export function clipped(text: string, length = 300): string {
  return text.length > length ? `${text.slice(0, length)}…` : text;
}
