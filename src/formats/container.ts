// Tells a file's format from its content, and lists what it holds.
import { Fault } from "../format/errors.ts";
import { startsAsSafetensors } from "../format/file_kinds.ts";
import { quote, quoteSome } from "../format/text.ts";
import { nameWrongFile, SNIFF_BYTES } from "../format/wrong_file.ts";
import { bytesOf, Cursor, expect, type Extent, headOf, partOf, startOf } from "./extent.ts";
import { corrupt, unsupported } from "./faults.ts";
import { GGUF_MAGIC, readGguf } from "./gguf/gguf.ts";
import type { GgufValue } from "./gguf/values.ts";
import { NPY_MAGIC, readNpy } from "./numpy/numpy.ts";
import { readPickle, Usage } from "./pytorch/pickle.ts";
import { stateNamesIn } from "./pytorch/torch_script.ts";
import { type Document, documentOf, LEGACY_MAGIC, readLegacy } from "./pytorch/torch_storage.ts";
import type { Context } from "./pytorch/torch_tensor.ts";
import { BARE_NAME, type Findings, walk } from "./pytorch/walk.ts";
import { checkMembers, type Member } from "./zip/member.ts";
import { Unpacker } from "./zip/unpacker.ts";
import { readZip } from "./zip/zip.ts";

/** The kinds of input that are read. The last four are distributed checkpoints, which are folders. */
export type Format =
  | "safetensors"
  | "pytorch"
  | "pytorch-legacy"
  | "torchscript"
  | "pickle"
  | "npy"
  | "npz"
  | "gguf"
  | "dcp"
  | "dcp-safetensors"
  | "dtensor"
  | "zero";

/** What a checkpoint holds. */
export interface Container extends Findings {
  format: Format;
  /** The members of its archives, whose checksums are still to be checked. */
  members: Map<string, Member>;
  /** Pickles that converting has no need to read, but that a Python loader might. */
  readonly unreadPickles: Extent[];
  /** What a user should know of it. */
  readonly notes: string[];
  gguf?: ReadonlyMap<string, GgufValue>;
}

/** A file of `torch.save`, with its pickle as it is. */
export interface TorchFile {
  readonly context: Context;
  readonly members: ReadonlyMap<string, Member>;
}

/** Adds the tensors of a pickle, under a path. */
type Add = (document: Document, prefix?: string) => void;

/** A container with nothing in it yet. */
export function emptyContainer(format: Format): Container {
  return { format, members: new Map(), tensors: [], others: [], asides: [], unreadPickles: [], notes: [] };
}

/** Whether a file starts as safetensors does, damaged or not. */
export function isSafetensors(file: Extent): boolean {
  return startsAsSafetensors(headOf(file, SNIFF_BYTES));
}

/** Whether a file starts as one of the checkpoint formats does. Protocols 0 and 1 have no signature, only habits. */
export function isCheckpoint(file: Extent): boolean {
  // deno-lint-ignore no-control-regex
  return /^(?:PK\x03\x04|PK\x05\x06|\x93NUMPY|GGUF|\x80[\x02-\x09]|L\d+L\n|\(+[dl]p\d|[}\]]q[\0\x01]|\(*c[\w.]+\n[\w.]+\n(?:p\d|q[\0\x01]|[()]))/
    .test(headOf(file, SNIFF_BYTES));
}

/** Lists a checkpoint without reading its tensors. `usage` collects what its pickles use. Throws a `Fault`. */
export function readContainer(file: Extent, usage: Usage = new Usage()): Container {
  const container = emptyContainer("pickle");
  const unpacker = new Unpacker(file.source);
  const add: Add = (document, prefix) => walk({ document, unpacker, usage }, container, prefix);
  readDocuments(file, { container, unpacker, usage, add });
  return container;
}

/** Opens a file of `torch.save` for a reader that knows where its tensors are. Throws a `Fault`. */
export function readTorch(file: Extent): TorchFile {
  const container = emptyContainer("pickle");
  const unpacker = new Unpacker(file.source);
  const usage = new Usage();
  const documents: Document[] = [];
  readDocuments(file, { container, unpacker, usage, add: (document) => documents.push(document) });
  if (!container.format.startsWith("pytorch")) throw corrupt("it was not written by torch.save");
  return { context: { document: documents[0], unpacker, usage }, members: container.members };
}

interface Reading {
  readonly container: Container;
  readonly unpacker: Unpacker;
  readonly usage: Usage;
  readonly add: Add;
}

function readDocuments(file: Extent, reading: Reading): void {
  const { container, unpacker } = reading;
  const head = headOf(file, SNIFF_BYTES);
  if (!isCheckpoint(file)) {
    if (head.startsWith("ustar", 257)) {
      throw unsupported("it is a tar archive. Unpack it, or save it again with PyTorch 0.2 or later");
    }
    throw nameWrongFile(bytesOf(partOf(file, 0, head.length))) ?? corrupt("it starts like no format that we read");
  }
  if (head.startsWith(GGUF_MAGIC)) {
    const { values, tensors } = readGguf(file);
    Object.assign(container, { format: "gguf", gguf: values, tensors });
    container.notes.push(
      "The names are llama.cpp's own, and so is the order of some rows. Other loaders expect others.",
    );
  } else if (head.startsWith(NPY_MAGIC)) {
    container.format = "npy";
    addNpy(file, undefined, reading);
  } else if (head.startsWith("PK")) {
    container.members = readZip(file, unpacker);
    readArchive(file, reading);
  } else readPlainPickle(file, undefined, reading);
}

function readPlainPickle(file: Extent, prefix: string | undefined, { container, usage, add }: Reading): void {
  const cursor = new Cursor(file);
  try {
    const { root } = readPickle(cursor, usage);
    const isLegacy = root === LEGACY_MAGIC && container.format === "pickle";
    if (isLegacy) container.format = "pytorch-legacy";
    const document = isLegacy ? readLegacy(cursor, usage) : documentOf(root, () => undefined);
    // More pickles may follow, and they would be neither converted nor accounted for.
    if (cursor.position < file.byteLength) throw corrupt(`${file.byteLength - cursor.position} bytes follow its end`);
    add(document, prefix);
  } catch (error) {
    // joblib puts each array's bytes between two opcodes.
    if (!(error instanceof Fault && usage.globals.values().some((name) => name.includes("joblib.numpy_pickle")))) {
      throw error;
    }
    throw unsupported("it is a joblib file, which we do not read. Load it with joblib, and save its arrays with NumPy");
  }
}

function addNpy(file: Extent, path: string | undefined, reading: Reading): void {
  const { array, pickled, isRecords } = readNpy(file);
  const { container } = reading;
  if (pickled && !isRecords) return readPlainPickle(pickled, path, reading);
  container.tensors.push({ path: path ?? BARE_NAME, group: undefined, found: array });
  if (pickled) container.unreadPickles.push(pickled);
}

function readArchive(file: Extent, reading: Reading): void {
  const { container, usage, add } = reading;
  const { members } = container;
  const names = [...members.keys()];
  const [main, rival] = names.filter((name) => /^([^/]*\/)?data\.pkl$/.test(name) && !name.startsWith("__MACOSX/"));
  if (rival !== undefined) {
    throw new Fault("unsupported-checkpoint", `it holds both ${quote(main)} and ${quote(rival)}. Unpack it first.`);
  }
  if (main === undefined) return readNpz(file, reading);

  const folder = main.slice(0, -"data.pkl".length);
  const order = members.get(`${folder}byteorder`);
  const isScript = members.has(`${folder}constants.pkl`);
  const read = ["data", ...isScript ? ["constants"] : []];
  const readNames = read.map((stem) => `${folder}${stem}.pkl`);
  // What is acted on now is checked now: damage there would give a misleading error, or wrong names.
  const needed = new Map(members.entries().filter(([name, member]) => readNames.includes(name) || member === order));
  expect(file, () => needed.values());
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

function readNpz(file: Extent, reading: Reading): void {
  const { container } = reading;
  container.format = "npz";
  expect(file, () => container.members.values().map((member) => startOf(member)));
  for (const [name, member] of container.members) {
    if (headOf(member, NPY_MAGIC.length) === NPY_MAGIC) addNpy(member, name.replace(/\.npy$/, ""), reading);
    else container.others.push({ path: name, what: `a file of ${member.byteLength} bytes` });
  }
  if (container.tensors.length > 0 || container.others.length === 0) return;
  const some = quoteSome([...container.members.keys()], 3);
  throw new Fault(
    "unsupported-checkpoint",
    `it is a zip archive with neither data.pkl nor NumPy arrays, only ${some}. Unpack it first.`,
  );
}
