// What one file of a delivery is, and what a loader must do with it.
import { basename, dirname } from "node:path";
import { Fault, TensorfileError } from "../../format/errors.ts";
import { CODE_NAME, isChecksumList } from "../../format/file_kinds.ts";
import { foreignFormatOf } from "../../format/foreign.ts";
import { parsePythonJson } from "../../format/json.ts";
import { MAX_INDEX_BYTES } from "../../format/shard_index.ts";
import { nameWrongFile, SNIFF_BYTES } from "../../format/wrong_file.ts";
import { type Container, isCheckpoint, isSafetensors, readContainer } from "../../formats/container.ts";
import { bytesOf, Cursor, type Extent, extentOf, headOf, partOf } from "../../formats/extent.ts";
import { LIMITS } from "../../formats/faults.ts";
import { lacking } from "../../formats/file_set.ts";
import { GGUF_MAGIC } from "../../formats/gguf/gguf.ts";
import { ggufPartsOf } from "../../formats/gguf/split.ts";
import { NPY_MAGIC } from "../../formats/numpy/numpy.ts";
import { readPickle, Usage } from "../../formats/pytorch/pickle.ts";
import { checkMembers } from "../../formats/zip/member.ts";
import { OpenFile } from "../../io/files/open_file.ts";
import { within } from "../../io/files/paths.ts";
import { exists } from "../../io/files/system_error.ts";
import { Model } from "../../model/model.ts";
import { openCheckpoint } from "../../open/checkpoint.ts";
import { open } from "../../open/open.ts";
import { openOnDisk } from "../../open/open_any.ts";
import { plainFileOf } from "./plain_files.ts";
import { globalsBeyond, hasPlainOpcodes } from "./weights_only.ts";

/** What loading a file takes. `document` is a configuration, a vocabulary, a text or a picture. */
export type Need = "tensor-data" | "weights-only" | "pickle" | "code" | "unknown" | "document";

/** The answer for one file. */
export interface Loading {
  /** What loading it takes. */
  readonly need: Need;
  /** Why, in a few words. */
  readonly detail: string;
  /** Every global that its pickles name. */
  readonly globals?: readonly string[];
  /** Those of them that PyTorch's `weights_only` refuses. */
  readonly globalsBeyond?: readonly string[];
}

/** A file's answer, with what the other questions need of it. */
export interface Examined {
  readonly loading: Loading;
  /** Its tensors, for the caller to close. */
  readonly model?: Model;
  /** The tensors that it holds and `model` lacks. */
  readonly unread?: readonly string[];
  /** Its content, if it is a text. */
  readonly text?: string;
  /** Why its weights cannot be had, if they cannot. */
  readonly damage?: string;
}

const TEXT_NAME =
  /\.(json|jsonl|txt|md|rst|ya?ml|toml|csv|tsv|jinja|tiktoken|vocab|model|bpe|codes|sig|asc|pub|log|svg|bib|cff)$|^(\.git\w+|licen[cs]e[\w.-]*|copying|notice|readme|latest)$/i;
/** How an audit opens a checkpoint. */
export const LENIENTLY = { mmap: false, skipUnsupported: true } as const;
/** Keys by which transformers' configurations ask for code to be imported. */
const CODE_KEYS = ["auto_map", "custom_pipelines"];

/** Examines a file by its content. Whatever cannot be read to its end is `unknown`. */
export function examine(path: string, dequantize?: boolean): Examined {
  let file: OpenFile | undefined;
  try {
    file = new OpenFile(path);
    const extent = extentOf(file);
    const name = basename(path);
    if (CODE_NAME.test(name) || /^(#!|\x7fELF)/.test(headOf(extent, 4)) && !isSafetensors(extent)) {
      return { loading: { need: "code", detail: "a program or its source" } };
    }
    const foreign = isSafetensors(extent) ? undefined : foreignFormatOf(path, headOf(extent, SNIFF_BYTES));
    if (name.endsWith(".distcp") && exists(within(dirname(path), ".metadata"))) {
      return { loading: { need: "pickle", detail: "one rank's pickles of a PyTorch distributed checkpoint" } };
    }
    if (isCheckpoint(extent) && !isSafetensors(extent) && !foreign) return examineCheckpoint(path, extent, dequantize);
    const disguised = examineAsPickle(extent);
    if (disguised) return disguised;
    if (foreign) return { loading: { need: "unknown", detail: `${foreign}, which we do not read` } };
    if (!isSafetensors(extent)) return examineOther(name, extent);
    return { loading: { need: "tensor-data", detail: "safetensors" }, model: open(path, { mmap: false }) };
  } catch (error) {
    return unreadable(error, new Usage());
  } finally {
    file?.close();
  }
}

function globalsOf(usage: Usage): Pick<Loading, "globals" | "globalsBeyond"> {
  return usage.globals.size === 0 ? {} : { globals: [...usage.globals].sort(), globalsBeyond: globalsBeyond(usage) };
}

function unreadable(error: unknown, usage: Usage): Examined {
  if (!(error instanceof TensorfileError || error instanceof Fault)) throw error;
  return { loading: { need: "unknown", detail: error.message, ...globalsOf(usage) }, damage: error.message };
}

/** Notes what the pickles in `extent` use, as far as they can be read. */
function scanPickles(extent: Extent, usage: Usage): void {
  try {
    for (const cursor = new Cursor(extent); cursor.position < extent.byteLength;) readPickle(cursor, usage);
  } catch (error) {
    if (!(error instanceof Fault)) throw error;
  }
}

function examineCheckpoint(path: string, extent: Extent, dequantize?: boolean): Examined {
  const usage = new Usage();
  let model: Model | undefined;
  try {
    const parts = ggufPartsOf(basename(path));
    if (parts.indexOf(basename(path)) > 0 && headOf(extent, 4) === GGUF_MAGIC) {
      // The first part stands for the model, and names any that is missing.
      if (!exists(within(dirname(path), parts[0]))) throw lacking([parts[0]]);
      return { loading: needOf(readContainer(extent), usage) };
    }
    const { catalog, summary, containers: [container] } = openOnDisk(path, { ...LENIENTLY, usage, dequantize });
    model = new Model(catalog);
    for (const _ of checkMembers(container.members));
    for (const pickle of container.unreadPickles) readPickle(new Cursor(pickle), usage);
    const unread = summary.skipped.map((tensor) => tensor.path);
    if (basename(path) === ".metadata" && model.size === 0) {
      model.close();
      model = openCheckpoint(dirname(path), LENIENTLY);
    }
    return { loading: { ...needOf(container, usage), ...globalsOf(usage) }, model, unread };
  } catch (error) {
    model?.close();
    // What follows a first pickle is run by a loader that reads on.
    if (!headOf(extent, 2).startsWith("PK")) scanPickles(extent, usage);
    return unreadable(error, usage);
  }
}

function needOf({ format, members, unreadPickles }: Container, usage: Usage): Pick<Loading, "need" | "detail"> {
  if (format === "gguf") return { need: "tensor-data", detail: "GGUF" };
  if (format === "torchscript") return { need: "code", detail: "TorchScript, which is a program with its weights" };
  if (members.keys().some((name) => CODE_NAME.test(name))) {
    return { need: "code", detail: "an archive with source code in it" };
  }
  if (format === "npy" || format === "npz") {
    if (members.values().some((member) => headOf(member, NPY_MAGIC.length) !== NPY_MAGIC)) {
      return { need: "unknown", detail: "an archive with other files beside NumPy arrays" };
    }
    return unreadPickles.length > 0 || usage.count > 0
      ? { need: "pickle", detail: "NumPy arrays of Python objects" }
      : { need: "tensor-data", detail: "NumPy arrays" };
  }
  if (format === "pickle") return { need: "pickle", detail: "a plain pickle, which has no restricted loader" };
  if (globalsBeyond(usage).length > 0) {
    return { need: "pickle", detail: "a PyTorch checkpoint that names globals beyond weights_only" };
  }
  if (!hasPlainOpcodes(usage)) {
    return { need: "pickle", detail: "a PyTorch checkpoint with opcodes that weights_only does not know" };
  }
  return { need: "weights-only", detail: "a PyTorch checkpoint within the scope of weights_only=True" };
}

/** A pickle needs no signature, so a text or even a valid safetensors file can be one too. By chance, none makes a call. */
function examineAsPickle(extent: Extent): Examined | undefined {
  const usage = new Usage();
  scanPickles(extent, usage);
  if (usage.count > LIMITS.opcodes) {
    return { loading: { need: "unknown", detail: "it reads as a pickle that is too long to examine" } };
  }
  const calls = [..."Rio\x81\x92"].some((opcode) => usage.opcodes[opcode.charCodeAt(0)]);
  const names = usage.globals.values().some((name) => /^[\p{ID_Continue}.]+$/u.test(name));
  return calls && names
    ? { loading: { need: "unknown", detail: "it would also run as a pickle", ...globalsOf(usage) } }
    : undefined;
}

function examineOther(name: string, extent: Extent): Examined {
  const head = headOf(extent, SNIFF_BYTES);
  const other = nameWrongFile(bytesOf(partOf(extent, 0, head.length)));
  if (head.startsWith("version https://git-lfs") || name.endsWith(".safetensors")) {
    return unreadable(other ?? new Fault("truncated", "it is a damaged safetensors file."), new Usage());
  }
  const plain = plainFileOf(name, extent);
  if (plain) return { loading: { need: "document", detail: plain } };
  if (!(TEXT_NAME.test(name) || isChecksumList(name)) || extent.byteLength > MAX_INDEX_BYTES) {
    return { loading: { need: "unknown", detail: "a format that we do not read" } };
  }
  try {
    const text = new TextDecoder("utf-8", { fatal: true }).decode(bytesOf(extent));
    return { loading: needOfText(name, text), text };
  } catch {
    return {
      loading: {
        need: "unknown",
        detail: `not the ${name.endsWith(".json") ? "JSON" : "UTF-8 text"} that its name promises`,
      },
    };
  }
}

function needOfText(name: string, text: string): Loading {
  let key: string | undefined;
  if (/\.json$/i.test(name)) {
    // In a vocabulary, a key like these has a number as its value.
    parsePythonJson(text, (found, value) => {
      if (CODE_KEYS.includes(found) && typeof value === "object" && value !== null) key = found;
      return value;
    });
  } else if (/\.ya?ml$/i.test(name)) key = /!!python\/[\w/]+/.exec(text)?.[0];
  return key
    ? { need: "code", detail: `its ${key} asks the loader to import code` }
    : { need: "document", detail: "text" };
}
