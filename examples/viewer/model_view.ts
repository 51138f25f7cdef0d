// The open model: its name, its lists, the search in them, and the keys that move about.
import { escapeText } from "../../src/browser.ts";
import { Activity } from "./activity.ts";
import { showDetails } from "./details.ts";
import { byId, element, paged } from "./dom.ts";
import { metadataList } from "./metadata.ts";
import { findMetadata, findTensors } from "./search.ts";
import { clipped, counted, number, totalsText } from "./text.ts";
import { type ChooseHandler, leafOf, treeOf } from "./tree.ts";
import type { ViewedModel } from "./viewed_model.ts";

const TITLE = document.title;
const TABS = ["tensors", "metadata"] as const;
const search = byId<HTMLInputElement>("search");
let chosen: HTMLElement | undefined;

export function hideModel(): void {
  document.title = TITLE;
  byId("model").hidden = true;
  byId("details").hidden = true;
  for (const id of [...TABS, "name", "summary", "quantization", "dtypes", "notes", "chosen", "about", "values"]) {
    byId(id).replaceChildren();
  }
}

export function showModel(model: ViewedModel): void {
  const { format, notes, totals, dtypes } = model;
  const name = escapeText(clipped(model.name));
  document.title = `${name} · ${TITLE}`;
  byId("name").append(name);
  byId("summary").append(`${totalsText(totals)}, ${format}`);
  byId("quantization").append(...quantizationOf(model));
  byId("dtypes").append(...Array.from(dtypes, ([dtype, some]) => element("li", "", `${dtype}: ${totalsText(some)}`)));
  byId("notes").append(...notes.map((note) => element("li", "", note)));
  search.value = "";
  search.oninput = () => showLists(model);
  showLists(model);
  showTab("tensors");
  byId("model").hidden = false;
}

/** Says that a model is quantized, and how many weights each scheme has. */
function quantizationOf({ rows }: ViewedModel): Node[] {
  const weights = rows.flatMap(({ weight }) => weight ?? []);
  if (weights.length === 0) return [];
  const counts = [...Map.groupBy(weights, ({ scheme }) => scheme ?? "an unknown scheme")]
    .sort(([, a], [, b]) => b.length - a.length)
    .map(([scheme, { length }]) => `${scheme} (${counted(length, "weight")})`);
  return [element("b", "", "Quantized: "), element("span", "", counts.join(", "))];
}

/** Lists what the search finds, or else everything. */
function showLists(model: ViewedModel): void {
  const query = search.value.trim();
  const isAll = query === "";
  const rows = isAll ? model.rows : findTensors(model.rows, query);
  const metadata = isAll ? model.metadata : findMetadata(model.metadata, query);
  const choose: ChooseHandler = (row, leaf) => {
    chosen?.removeAttribute("aria-current");
    chosen = leaf;
    leaf.ariaCurrent = "true";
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
