// The open model: its name, its lists, the search in them, and the keys that move about.
import { Activity } from "./activity.ts";
import { showDetails } from "./details.ts";
import { byId, clipped, counted, element, number, paged, visible } from "./dom.ts";
import { metadataList } from "./metadata.ts";
import type { Shown } from "./shown.ts";
import { type Choose, leafOf, sizeOf, treeOf } from "./tree.ts";

const TITLE = document.title;
const TABS = ["tensors", "metadata"] as const;
const search = byId<HTMLInputElement>("search");
let chosen: HTMLElement | undefined;

export function hideModel(): void {
  document.title = TITLE;
  byId("model").hidden = byId("details").hidden = true;
  for (const id of [...TABS, "name", "summary", "notes", "chosen", "about", "values"]) byId(id).replaceChildren();
}

export function showModel(model: Shown): void {
  const { name, format, notes, rows } = model;
  const parameters = rows.reduce((sum, { shape = [0] }) => sum + shape.reduce((a, b) => a * b, 1), 0);
  document.title = `${visible(clipped(name))} · ${TITLE}`;
  byId("name").append(visible(clipped(name)));
  byId("summary").append(
    `${counted(rows.length, "tensor")}, ${counted(parameters, "parameter")}, ${sizeOf(rows)}, ${format}`,
  );
  byId("notes").append(...notes.map((note) => element("li", "", note)));
  search.value = "";
  (search.oninput = () => showLists(model))();
  showTab("tensors");
  byId("model").hidden = false;
}

/** Lists what has every word of the search. */
function showLists(model: Shown): void {
  const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
  const isAll = words.length === 0;
  const hasWords = (text: string): boolean => words.every((word) => text.includes(word));
  const rows = model.rows.filter(({ name, type = "" }) => isAll || hasWords(`${name} ${type}`.toLowerCase()));
  const metadata = model.metadata.filter((entry) => isAll || hasWords(entry.join(" ").toLowerCase()));
  const choose: Choose = (row, leaf) => {
    chosen?.removeAttribute("aria-current");
    (chosen = leaf).ariaCurrent = "true";
    showDetails(model, row);
    leaf.scrollIntoView({ block: "nearest" });
  };
  const fill = (tab: typeof TABS[number], { length }: readonly unknown[], list: HTMLElement): void => {
    byId(`${tab}-count`).textContent = number(length);
    byId(tab).replaceChildren(length > 0 ? list : element("p", "faint", isAll ? "None." : "Nothing matches."));
  };
  fill("tensors", rows, isAll ? treeOf(rows, choose) : paged(rows, (row) => leafOf(row, choose)));
  fill("metadata", metadata, metadataList(metadata));
  scrollToStart();
}

function showTab(shown: string): void {
  for (const tab of TABS) {
    byId(tab).hidden = tab !== shown;
    byId(`${tab}-tab`).ariaPressed = String(tab === shown);
  }
  scrollToStart();
}

/** Goes back to the first line of the list, if the page is further down. */
function scrollToStart(): void {
  const section = byId("lists").parentElement!;
  scrollBy(0, Math.min(0, section.getBoundingClientRect().top));
}

function closeDetails(): void {
  Activity.current?.stop();
  byId("details").hidden = true;
  chosen?.removeAttribute("aria-current");
  (chosen?.isConnected ? chosen : search).focus();
}

/** The search, and the lines of the list that can be seen. */
function stops(): HTMLElement[] {
  const lines = byId("lists").querySelectorAll<HTMLElement>("summary, button, .entry");
  return [search, ...Array.from(lines).filter((line) => line.checkVisibility())];
}

for (const tab of TABS) byId(`${tab}-tab`).onclick = () => showTab(tab);
byId("close").onclick = closeDetails;
document.onkeydown = (event) => {
  const { key } = event;
  const target = event.target as HTMLElement;
  if (byId("model").hidden || event.ctrlKey || event.metaKey || event.altKey) return;
  if (key === "Escape" && !byId("details").hidden) closeDetails();
  else if (key === "/" && !(target instanceof HTMLInputElement)) search.select();
  else if (key === "Enter" && target === search) {
    const [, first] = stops();
    first?.focus();
    first?.click();
  } else if (key === "ArrowDown" || key === "ArrowUp") {
    const all = stops();
    const at = all.indexOf(byId("details").contains(target) ? chosen! : target);
    if (at < 0) return;
    all[at + (key === "ArrowDown" ? 1 : -1)]?.focus();
  } else return;
  event.preventDefault();
};
