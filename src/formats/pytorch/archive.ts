// Zip archives: those of torch.save and TorchScript, and NumPy's.
import { Fault } from "../../format/errors.ts";
import { CODE_NAME, USUAL_PICKLES } from "../../format/file_kinds.ts";
import { quote } from "../../format/text.ts";
import { nameWrongFile, SNIFF_BYTES } from "../../format/wrong_file.ts";
import { type Container, emptyContainer } from "../container.ts";
import { bytesOf, Cursor, type Extent, headOf, prefetch, startOf } from "../extent.ts";
import { corrupt } from "../faults.ts";
import type { FileFormat } from "../format.ts";
import { NPY, readNpz } from "../numpy/format.ts";
import { checkMembers, type ZipMember } from "../zip/member.ts";
import { Unpacker } from "../zip/unpacker.ts";
import { readZip } from "../zip/zip.ts";
import { PickleUsage, readPickle } from "./pickle.ts";
import { listPickles, PICKLE, type PickleCollector, readPlainPickle } from "./plain_pickle.ts";
import { stateNamesIn } from "./torch_script.ts";
import { documentOf, type PickleDocument } from "./torch_storage.ts";
import type { PickleContext } from "./torch_tensor.ts";
import { needOfTorch } from "./weights_only.ts";

/** A file of `torch.save` whose pickle has been parsed, but not searched for tensors. */
export interface TorchFile {
  readonly context: PickleContext;
  readonly members: ReadonlyMap<string, ZipMember>;
}

/** What `torch.save`, TorchScript and `numpy.savez` write. Only the list of its members tells which of them it is. */
export const ARCHIVE: FileFormat = {
  kind: "file",
  name: "a zip archive",
  extensions: [".bin", ".pt", ".pth", ".ckpt", ".npz"],
  usualNames: USUAL_PICKLES,
  tier: "checkpoint",
  sniff: (head) => head.startsWith("PK\x03\x04") || head.startsWith("PK\x05\x06"),
  list: (file, { usage }) => listPickles(file, readArchive, usage),
  loaderNeed(container, usage) {
    if (container.format === "torchscript") {
      return { need: "code", detail: "TorchScript, which is a program with its weights" };
    }
    if (container.members.keys().some((name) => CODE_NAME.test(name))) {
      return { need: "code", detail: "an archive with source code in it" };
    }
    return container.format === "npz" ? NPY.loaderNeed(container, usage) : needOfTorch(usage);
  },
};

/** Lists a file that should be one of `torch.save`. Throws a `Fault`. */
export function listTorch(file: Extent): Container {
  return listPickles(file, readArchiveOrLegacy);
}

/** Opens a file of `torch.save` for a reader that knows where its tensors are. Throws a `Fault`. */
export function readTorch(file: Extent): TorchFile {
  const container = emptyContainer("pickle");
  const unpacker = new Unpacker(file.source);
  const usage = new PickleUsage();
  const documents: PickleDocument[] = [];
  readArchiveOrLegacy(file, { container, unpacker, usage, add: (document) => documents.push(document) });
  if (!container.format.startsWith("pytorch")) throw corrupt("it was not written by torch.save");
  return { context: { document: documents[0], unpacker, usage }, members: container.members };
}

/** `torch.save` writes an archive, or on request its legacy format. */
function readArchiveOrLegacy(file: Extent, collector: PickleCollector): void {
  const head = headOf(file, SNIFF_BYTES);
  if (ARCHIVE.sniff(head, "")) return readArchive(file, collector);
  if (PICKLE.sniff(head, "")) return readPlainPickle(file, collector);
  throw nameWrongFile(bytesOf(startOf(file, SNIFF_BYTES))) ?? corrupt("it was not written by torch.save");
}

function readArchive(file: Extent, collector: PickleCollector): void {
  const { container, unpacker, usage, add } = collector;
  const members = readZip(file, unpacker);
  container.members = members;
  const names = [...members.keys()];
  const [main, second] = names.filter((name) => /^([^/]*\/)?data\.pkl$/.test(name) && !name.startsWith("__MACOSX/"));
  if (second !== undefined) {
    throw new Fault("unsupported-checkpoint", `it holds both ${quote(main)} and ${quote(second)}. Unpack it first.`);
  }
  if (main === undefined) return readNpz(file, collector);

  const folder = main.slice(0, -"data.pkl".length);
  const order = members.get(`${folder}byteorder`);
  const isScript = members.has(`${folder}constants.pkl`);
  const read = ["data", ...isScript ? ["constants"] : []];
  const readNames = read.map((stem) => `${folder}${stem}.pkl`);
  // Check the CRCs of the members that are parsed here. Damage in them would give a misleading error, or wrong names.
  const needed = new Map(members.entries().filter(([name, member]) => readNames.includes(name) || member === order));
  prefetch(file, () => needed.values());
  for (const _ of checkMembers(needed));
  const byteOrder = order ? headOf(order, 8) : "little";
  if (byteOrder !== "little" && byteOrder !== "big") throw corrupt(`its byte order is ${quote(byteOrder)}`);

  container.format = isScript ? "torchscript" : "pytorch";
  for (const stem of read) {
    const { root } = readPickle(new Cursor(members.get(`${folder}${stem}.pkl`)!), usage);
    if (stem === "constants" && Array.isArray(root) && root.length === 0) continue;
    const document = documentOf(root, (key) => members.get(`${folder}${stem}/${key}`), byteOrder === "big");
    add(
      isScript ? { ...document, stateNamesOf: stateNamesIn(members, folder) } : document,
      stem === "data" ? undefined : stem,
    );
  }
  for (const [name, member] of members) {
    if (/\.pkl$/i.test(name) && !readNames.includes(name)) container.unreadPickles.push(member);
  }
}
