/// <reference lib="dom" />
/// <reference lib="dom.iterable" />

import { escapeText } from "../../src/browser.ts";
import { number } from "./text.ts";

const PAGE_ROWS = 200;

/** The one way in which this page makes elements. A string becomes a text node, so a file cannot add markup. */
export function element<Tag extends keyof HTMLElementTagNameMap>(
  tag: Tag,
  className: string,
  ...children: (Node | string)[]
): HTMLElementTagNameMap[Tag] {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children.map((child) => typeof child === "string" ? escapeText(child) : child));
  return made;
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
    const rows = items.slice(shown, shown + PAGE_ROWS).map(rowOf);
    shown += PAGE_ROWS;
    more.before(...rows);
    more.textContent = `Show more (${number(items.length - shown)} left)`;
    if (shown >= items.length) more.remove();
    return rows;
  }
  const list = element("div", "", Object.assign(more, { className: "more" }));
  addPage();
  return list;
}
