import { clipped, counted, element, paged, size } from "./dom.ts";
import type { Row } from "./shown.ts";

export type Choose = (row: Row, leaf: HTMLElement) => void;

export function describe({ type, shape, byteLength }: Row): string {
  return shape ? `${type} [${clipped(shape.join(", "), 100)}] · ${size(byteLength)}` : "unsupported";
}

export function sizeOf(rows: readonly Row[]): string {
  return size(rows.reduce((sum, { byteLength }) => sum + byteLength, 0));
}

/** The line of a tensor, without the first `start` characters of its name. */
export function leafOf(row: Row, choose: Choose, start = 0): HTMLElement {
  const label = element("span", "", clipped(row.name.slice(start) || row.name || '""'));
  const leaf = element("button", "tensor", label, " ", element("small", "", describe(row)));
  leaf.onclick = () => choose(row, leaf);
  return leaf;
}

/** Groups `rows` by the dotted step of their names that begins at `start`. A branch is built when it is first opened. */
export function treeOf(rows: readonly Row[], choose: Choose, start = 0): HTMLElement {
  const groups = [...Map.groupBy(rows, ({ name }) => stepOf(name, start))];
  return paged(groups, ([step, members]) => {
    if (members.length === 1) return leafOf(members[0], choose, start);
    // Steps that all its members share go on one line.
    const [{ name }] = members;
    let end = start + step.length;
    for (let next; (next = stepOf(name, end)) && members.every((row) => row.name.startsWith(next!, end));) {
      if (!next.endsWith(".")) break;
      end += next.length;
    }
    const note = element("small", "", `${counted(members.length, "tensor")} · ${sizeOf(members)}`);
    const label = element("span", "", clipped(name.slice(start, end - 1)));
    const branch = element("details", "", element("summary", "", label, " ", note));
    branch.addEventListener("toggle", () => branch.append(treeOf(members, choose, end)), { once: true });
    branch.open = groups.length === 1;
    return branch;
  });
}

/** The step of `name` from `start`, with its dot. */
function stepOf(name: string, start: number): string {
  return name.slice(start, name.indexOf(".", start) + 1 || undefined);
}
