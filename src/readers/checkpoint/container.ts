// Tells a file's format from its content, and lists what it holds.
import { Fault } from "../../format/errors.ts";
import { startsAsSafetensors } from "../../format/file_kinds.ts";
import { quote, quoteSome } from "../../format/text.ts";
import { nameWrongFile, SNIFF_BYTES } from "../../format/wrong_file.ts";
import { bytesOf, Cursor, type Extent, headOf, partOf, Unpacker } from "./extent.ts";
import { corrupt } from "./faults.ts";
import { NPY_MAGIC, readNpy } from "./numpy.ts";
import { readPickle, Usage } from "./pickle.ts";
import { stateNamesIn } from "./torch_script.ts";
import { type Document, documentOf, LEGACY_MAGIC, readLegacy } from "./torch_storage.ts";
import { BARE_NAME, type Findings, walk } from "./walk.ts";
import { checkMembers, type Member, readZip } from "./zip.ts";

/** The kinds of file that are read. */
export type Format = "safetensors" | "pytorch" | "pytorch-legacy" | "torchscript" | "pickle" | "npy" | "npz";

/** What a checkpoint file holds. */
export interface Container extends Findings {
  format: Format;
  /** The members of its archive, whose checksums are still to be checked. */
  members: ReadonlyMap<string, Member>;
  /** Pickles that converting has no need to read, but that a Python loader might. */
  readonly unreadPickles: Extent[];
}

/** Whether a file starts as safetensors does, damaged or not. */
export function isSafetensors(file: Extent): boolean {
  return startsAsSafetensors(headOf(file, SNIFF_BYTES));
}

/** Whether a file starts as one of the checkpoint formats does. Protocols 0 and 1 have no signature, only habits. */
export function isCheckpoint(file: Extent): boolean {
  // deno-lint-ignore no-control-regex
  return /^(?:PK\x03\x04|PK\x05\x06|\x93NUMPY|\x80[\x02-\x09]|L\d+L\n|\(+[dl]p\d|[}\]]q[\0\x01]|\(*c[\w.]+\n[\w.]+\n(?:p\d|q[\0\x01]|[()]))/
    .test(headOf(file, SNIFF_BYTES));
}

/** Lists a checkpoint without reading its tensors. `usage` collects what its pickles use. Throws a `Fault`. */
export function readContainer(file: Extent, usage: Usage = new Usage()): Container {
  const container: Container = {
    format: "pickle",
    members: new Map(),
    tensors: [],
    others: [],
    asides: [],
    unreadPickles: [],
  };
  const head = headOf(file, SNIFF_BYTES), unpacker = new Unpacker(file.source);
  const add = (document: Document, prefix?: string): void => walk({ document, unpacker, usage }, container, prefix);
  if (!isCheckpoint(file)) {
    if (head.startsWith("ustar", 257)) {
      throw new Fault(
        "unsupported-checkpoint",
        "it is a tar archive. Unpack it, or save it again with PyTorch 0.2 or later.",
      );
    }
    throw nameWrongFile(bytesOf(partOf(file, 0, head.length))) ?? corrupt("it starts like no format that we read");
  }

  if (head.startsWith(NPY_MAGIC)) {
    container.format = "npy";
    addNpy(container, BARE_NAME, file);
  } else if (head.startsWith("PK")) {
    container.members = readZip(file, unpacker);
    readArchive(container, usage, add);
  } else {
    const cursor = new Cursor(file), { root } = readPickle(cursor, usage);
    if (root === LEGACY_MAGIC) container.format = "pytorch-legacy";
    const document = root === LEGACY_MAGIC ? readLegacy(cursor, usage) : documentOf(root, () => undefined);
    // More pickles may follow, and they would be neither converted nor accounted for.
    if (cursor.position < file.byteLength) throw corrupt(`${file.byteLength - cursor.position} bytes follow its end`);
    add(document);
  }
  return container;
}

function addNpy(container: Container, path: string, file: Extent): void {
  const { array, pickled } = readNpy(file);
  container.tensors.push({ path, group: undefined, found: array });
  if (pickled) container.unreadPickles.push(pickled);
}

function readArchive(container: Container, usage: Usage, add: (document: Document, prefix?: string) => void): void {
  const { members } = container, names = [...members.keys()];
  const [main, rival] = names.filter((name) => /^([^/]*\/)?data\.pkl$/.test(name) && !name.startsWith("__MACOSX/"));
  if (rival !== undefined) {
    throw new Fault("unsupported-checkpoint", `it holds both ${quote(main)} and ${quote(rival)}. Unpack it first.`);
  }
  if (main === undefined) return readNpz(container);

  const folder = main.slice(0, -"data.pkl".length), order = members.get(`${folder}byteorder`);
  const isScript = members.has(`${folder}constants.pkl`);
  const read = ["data", ...isScript ? ["constants"] : []], readNames = read.map((stem) => `${folder}${stem}.pkl`);
  // What is acted on now is checked now: damage there would give a misleading error, or wrong names.
  for (const _ of checkMembers([...members].filter(([name, member]) => readNames.includes(name) || member === order)));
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

function readNpz(container: Container): void {
  container.format = "npz";
  for (const [name, member] of container.members) {
    if (headOf(member, NPY_MAGIC.length) === NPY_MAGIC) addNpy(container, name.replace(/\.npy$/, ""), member);
    else container.others.push({ path: name, what: `a file of ${member.byteLength} bytes` });
  }
  if (container.tensors.length > 0 || container.others.length === 0) return;
  const some = quoteSome([...container.members.keys()], 3);
  throw new Fault(
    "unsupported-checkpoint",
    `it is a zip archive with neither data.pkl nor NumPy arrays, only ${some}. Unpack it first.`,
  );
}
