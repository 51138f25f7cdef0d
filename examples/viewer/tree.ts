import type { TensorInfo } from "../../src/core.ts";
import { formatShape } from "../../src/format/text.ts";
import { element, size } from "./dom.ts";

const PAGE_ROWS = 200;
const { compare } = new Intl.Collator("en", { numeric: true });

/** Groups tensors by the dotted steps of their names from `depth` on. A branch is built when it is first opened. */
export function treeOf(tensors: readonly TensorInfo[], choose: (tensor: TensorInfo) => void, depth = 0): HTMLElement {
  const groups = [...Map.groupBy(tensors, ({ name }) => name.split(".").at(depth))]
    .sort(([a], [b]) => compare(a ?? "", b ?? "")).map(([, members]) => members);
  const tree = element("div", ""), more = element("button", "", "Show more");

  function rowOf(members: TensorInfo[]): HTMLElement {
    const [{ name, dtype, shape }] = members, steps = name.split(".");
    const total = size(members.reduce((sum, { byteLength }) => sum + byteLength, 0));
    if (members.length === 1) {
      const note = element("small", "", `${dtype} ${formatShape(shape)} · ${total}`);
      const leaf = element("button", "tensor", steps.slice(depth).join(".") || name, note);
      leaf.onclick = () => choose(members[0]);
      return leaf;
    }
    const branch = element(
      "details",
      "",
      element("summary", "", steps[depth], element("small", "", `${members.length} tensors · ${total}`)),
    );
    branch.addEventListener("toggle", () => branch.append(treeOf(members, choose, depth + 1)), { once: true });
    branch.open = groups.length === 1;
    return branch;
  }

  let shown = 0;
  more.onclick = () => {
    more.before(...groups.slice(shown, shown += PAGE_ROWS).map(rowOf));
    more.hidden = shown >= groups.length;
  };
  tree.append(more);
  more.click();
  return tree;
}
