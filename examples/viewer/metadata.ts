import { escapeText } from "../../src/browser.ts";
import { button, element, paged } from "./dom.ts";
import { clipped, counted } from "./text.ts";
import type { ViewedModel } from "./viewed_model.ts";

/** A longer value is shown in steps of growing size. */
const FIRST_CHARACTERS = 1000;

export function metadataList(entries: ViewedModel["metadata"]): HTMLElement {
  return paged(entries, ([key, value]) => {
    const text = element("div", "value");
    const more = button("", () => show(100 * shown));
    const entry = element("div", "entry", element("b", "", clipped(key, FIRST_CHARACTERS)), text, more);
    let shown = 0;
    function show(length: number): void {
      shown = length;
      // Line breaks and tabs are kept, since a model card is laid out with them.
      text.textContent = clipped(value, length).replaceAll("\r\n", "\n").replace(/[^\n\t]+/g, escapeText);
      more.textContent = `Show more (${counted(value.length - shown, "character")} left)`;
      if (shown < value.length) return;
      if (more === document.activeElement) entry.focus({ preventScroll: true });
      more.remove();
    }
    show(FIRST_CHARACTERS);
    return Object.assign(entry, { tabIndex: -1 });
  });
}
