// A pickle that is a file of its own: a plain one, or the legacy format of torch.save.
import { Fault } from "../../format/errors.ts";
import { type Container, emptyContainer } from "../container.ts";
import { Cursor, type Extent } from "../extent.ts";
import { corrupt, unsupported } from "../faults.ts";
import type { FileFormat } from "../format.ts";
import { Unpacker } from "../zip/unpacker.ts";
import { PickleUsage, readPickle } from "./pickle.ts";
import { documentOf, LEGACY_MAGIC, type PickleDocument, readLegacy } from "./torch_storage.ts";
import { walk } from "./walk.ts";
import { needOfTorch } from "./weights_only.ts";

/** The state that is shared while the pickles of one file are read, and the container that receives their tensors. */
export interface PickleCollector {
  readonly container: Container;
  readonly unpacker: Unpacker;
  readonly usage: PickleUsage;
  /** Adds the tensors of a pickle to the container, under a path. */
  add(document: PickleDocument, prefix?: string): void;
}

/**
 * Protocols 2 and later start with their number. Protocols 0 and 1 have no signature, so we match their usual first
 * opcodes.
 */
// deno-lint-ignore no-control-regex
const START = /^(?:\x80[\x02-\x09]|L\d+L\n|\(+[dl]p\d|[}\]]q[\0\x01]|\(*c[\w.]+\n[\w.]+\n(?:p\d|q[\0\x01]|[()]))/;

/** A pickle outside any archive. */
export const PICKLE: FileFormat = {
  kind: "file",
  name: "a pickle",
  extensions: [".pkl"],
  tier: "checkpoint",
  sniff: (head) => START.test(head),
  list: (file, { usage }) => listPickles(file, readPlainPickle, usage),
  loaderNeed: ({ format }, usage) =>
    format === "pickle"
      ? { need: "pickle", detail: "a plain pickle, which has no restricted loader" }
      : needOfTorch(usage),
};

/** Lists `file` with `read`, and takes every tensor of the pickles that it finds. Throws a `Fault`. */
export function listPickles(
  file: Extent,
  read: (file: Extent, collector: PickleCollector) => void,
  usage: PickleUsage = new PickleUsage(),
): Container {
  const container = emptyContainer("pickle");
  const unpacker = new Unpacker(file.source);
  const add: PickleCollector["add"] = (document, prefix) => walk({ document, unpacker, usage }, container, prefix);
  read(file, { container, unpacker, usage, add });
  return container;
}

/** Reads a pickle that fills `file`. Its tensors are named under `prefix`. */
export function readPlainPickle(file: Extent, { container, usage, add }: PickleCollector, prefix?: string): void {
  const cursor = new Cursor(file);
  try {
    const { root } = readPickle(cursor, usage);
    const isLegacy = root === LEGACY_MAGIC && container.format === "pickle";
    if (isLegacy) container.format = "pytorch-legacy";
    const document = isLegacy ? readLegacy(cursor, usage) : documentOf(root, () => undefined);
    // Refuse trailing bytes: they could be further pickles, which we would neither convert nor audit.
    if (cursor.position < file.byteLength) throw corrupt(`${file.byteLength - cursor.position} bytes follow its end`);
    add(document, prefix);
  } catch (error) {
    // joblib writes the raw bytes of each array between two opcodes, so its files look like malformed pickles.
    if (!(error instanceof Fault && usage.globals.values().some((name) => name.includes("joblib.numpy_pickle")))) {
      throw error;
    }
    throw unsupported("it is a joblib file, which we do not read. Load it with joblib, and save its arrays with NumPy");
  }
}
