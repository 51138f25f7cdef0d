// NumPy's files: one array, or an archive of them.
import { Fault } from "../../format/errors.ts";
import { quoteSome } from "../../format/text.ts";
import { BARE_NAME } from "../container.ts";
import { type Extent, headOf, prefetch, startOf } from "../extent.ts";
import type { FileFormat } from "../format.ts";
import { listPickles, type PickleCollector, readPlainPickle } from "../pytorch/plain_pickle.ts";
import { NPY_MAGIC, readNpy } from "./numpy.ts";

/** A `.npy` file. An `.npz` has the signature of any zip archive, so `ARCHIVE` detects it and calls `readNpz`. */
export const NPY: FileFormat = {
  kind: "file",
  name: "a NumPy array",
  extensions: [".npy"],
  tier: "checkpoint",
  sniff: (head) => head.startsWith(NPY_MAGIC),
  list: (file, { usage }) => listPickles(file, readLoneNpy, usage),
  loaderNeed({ members, unreadPickles }, usage) {
    if (members.values().some((member) => headOf(member, NPY_MAGIC.length) !== NPY_MAGIC)) {
      return { need: "unknown", detail: "an archive with other files beside NumPy arrays" };
    }
    return unreadPickles.length > 0 || usage.count > 0
      ? { need: "pickle", detail: "NumPy arrays of Python objects" }
      : { need: "tensor-data", detail: "NumPy arrays" };
  },
};

function readLoneNpy(file: Extent, collector: PickleCollector): void {
  collector.container.format = "npy";
  addNpy(file, undefined, collector);
}

function addNpy(file: Extent, path: string | undefined, collector: PickleCollector): void {
  const { array, pickled, isRecords } = readNpy(file);
  const { container } = collector;
  if (pickled && !isRecords) return readPlainPickle(pickled, collector, path);
  container.tensors.push({ path: path ?? BARE_NAME, group: undefined, found: array });
  if (pickled) container.unreadPickles.push(pickled);
}

/** Lists the arrays among the members of an archive. Throws a `Fault`. */
export function readNpz(file: Extent, collector: PickleCollector): void {
  const { container } = collector;
  container.format = "npz";
  prefetch(file, () => container.members.values().map((member) => startOf(member)));
  for (const [name, member] of container.members) {
    if (headOf(member, NPY_MAGIC.length) === NPY_MAGIC) addNpy(member, name.replace(/\.npy$/, ""), collector);
    else container.others.push({ path: name, what: `a file of ${member.byteLength} bytes` });
  }
  if (container.tensors.length > 0 || container.others.length === 0) return;
  const some = quoteSome([...container.members.keys()], 3);
  throw new Fault(
    "unsupported-checkpoint",
    `it is a zip archive with neither data.pkl nor NumPy arrays, only ${some}. Unpack it first.`,
  );
}
