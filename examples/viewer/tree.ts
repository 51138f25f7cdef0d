// The list of tensors, as a tree of the steps in their names.
import { formatSize } from "../../src/browser.ts";
import { element, paged } from "./dom.ts";
import { clipped, counted, shapeText } from "./text.ts";
import type { TensorRow } from "./viewed_model.ts";

export type ChooseHandler = (row: TensorRow, leaf: HTMLElement) => void;

/** A tensor's type, shape and size. A quantized weight has its scheme and the shape of its values instead. */
export function describe({ stored, weight }: TensorRow): string {
  if (!stored) return "unsupported";
  const size = formatSize(stored.byteLength);
  if (!weight) return `${stored.dtype} ${shapeText(stored.shape)} · ${size}`;
  if (!weight.shape) return `${stored.dtype} codes ${shapeText(stored.shape)} · ${size}`;
  const scheme = weight.scheme?.startsWith(`${stored.dtype} `) ? `scaled ${stored.dtype}` : weight.scheme;
  return `${scheme} ${shapeText(weight.shape)} · ${size}`;
}

function sizeOf(rows: readonly TensorRow[]): string {
  return formatSize(rows.reduce((sum, { stored }) => sum + (stored?.byteLength ?? 0), 0));
}

/** The line of a tensor, without the first `start` characters of its name. */
export function leafOf(row: TensorRow, choose: ChooseHandler, start = 0): HTMLElement {
  const label = element("span", "", clipped(row.name.slice(start) || row.name || '""'));
  const leaf = element(
    "button",
    row.isCompanion ? "tensor companion" : "tensor",
    label,
    " ",
    element("small", "", describe(row)),
  );
  leaf.onclick = () => choose(row, leaf);
  return leaf;
}

/** Groups `rows` by the dotted step of their names that begins at `start`. A branch is built when it is first opened. */
export function treeOf(rows: readonly TensorRow[], choose: ChooseHandler, start = 0): HTMLElement {
  const groups = [...Map.groupBy(rows, ({ name }) => stepOf(name, start))];
  return paged(groups, ([step, members]) => {
    if (members.length === 1) return leafOf(members[0], choose, start);
    // Steps that all its members share go on one line.
    const [{ name }] = members;
    const end = sharedEnd(members, start + step.length);
    const note = element("small", "", `${counted(members.length, "tensor")} · ${sizeOf(members)}`);
    const label = element("span", "", clipped(name.slice(start, end - 1)));
    const branch = element("details", "", element("summary", "", label, " ", note));
    branch.addEventListener("toggle", () => branch.append(treeOf(members, choose, end)), { once: true });
    branch.open = groups.length === 1;
    return branch;
  });
}

/** Where the whole steps end that all `rows` share from `start` on. */
function sharedEnd(rows: readonly TensorRow[], start: number): number {
  let end = start;
  for (;;) {
    const step = stepOf(rows[0].name, end);
    if (!step.endsWith(".") || !rows.every(({ name }) => name.startsWith(step, end))) return end;
    end += step.length;
  }
}

/** The step of `name` from `start`, with its dot. */
function stepOf(name: string, start: number): string {
  return name.slice(start, name.indexOf(".", start) + 1 || undefined);
}
