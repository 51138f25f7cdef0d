/// <reference lib="dom" />
import { escapeText } from "../../src/format/text.ts";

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

export function byId<T extends HTMLElement>(id: string): T {
  return document.getElementById(id) as T;
}

const compact = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });

export function size(byteLength: number): string {
  const power = Math.min(4, Math.floor(Math.log10(byteLength || 1) / 3));
  return `${compact.format(byteLength / 1000 ** power)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}
