import { button, clipped, counted, element, paged, visible } from "./dom.ts";
import type { Shown } from "./shown.ts";

/** A longer value is shown in steps of growing size. */
const FIRST_CHARACTERS = 1000;

export function metadataList(entries: Shown["metadata"]): HTMLElement {
  return paged(entries, ([key, value]) => {
    const text = element("div", "value");
    const more = button("", () => show(100 * shown));
    const entry = element("div", "entry", element("b", "", clipped(key, FIRST_CHARACTERS)), text, more);
    let shown = 0;
    function show(length: number): void {
      text.textContent = visible(clipped(value, shown = length).replaceAll("\r\n", "\n"), "\n\t");
      more.textContent = `Show more (${counted(value.length - shown, "character")} left)`;
      if (shown < value.length) return;
      if (more === document.activeElement) entry.focus({ preventScroll: true });
      more.remove();
    }
    show(FIRST_CHARACTERS);
    return Object.assign(entry, { tabIndex: -1 });
  });
}
