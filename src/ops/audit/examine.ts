// What one file of a delivery is, and what a loader must do with it.
import { basename, dirname } from "node:path";
import { Fault, TensorfileError } from "../../format/errors.ts";
import { CODE_NAME, isChecksumList } from "../../format/file_kinds.ts";
import { parsePythonJson } from "../../format/json.ts";
import { MAX_INDEX_BYTES } from "../../format/shard_index.ts";
import { nameWrongFile, SNIFF_BYTES } from "../../format/wrong_file.ts";
import type { Container } from "../../formats/container.ts";
import { detect } from "../../formats/detect.ts";
import { bytesOf, Cursor, type Extent, extentOf, headOf, partOf } from "../../formats/extent.ts";
import { LIMITS } from "../../formats/faults.ts";
import { missingFiles } from "../../formats/file_set.ts";
import type { FileFormat, LoaderNeed } from "../../formats/format.ts";
import { PickleUsage, readPickle } from "../../formats/pytorch/pickle.ts";
import { PICKLE } from "../../formats/pytorch/plain_pickle.ts";
import { globalsBeyond } from "../../formats/pytorch/weights_only.ts";
import { SAFETENSORS } from "../../formats/safetensors/format.ts";
import { FORMATS } from "../../formats/table.ts";
import { checkMembers } from "../../formats/zip/member.ts";
import { OpenFile } from "../../io/files/open_file.ts";
import { within } from "../../io/files/paths.ts";
import { exists } from "../../io/files/system_error.ts";
import { Model } from "../../model/model.ts";
import { openCheckpoint } from "../../open/checkpoint.ts";
import { openOnDisk } from "../../open/disk.ts";
import { open } from "../../open/open.ts";
import { plainFileOf } from "./plain_files.ts";

/** What loading one file takes. */
export interface Loading extends LoaderNeed {
  /** Every global that its pickles name. */
  readonly globals?: readonly string[];
  /** Those of them that PyTorch's `weights_only` refuses. */
  readonly globalsBeyond?: readonly string[];
}

/** What examining one file has found, for the other checks of the audit to use. */
export interface FileReport {
  readonly loading: Loading;
  /** Its tensors, for the caller to close. */
  readonly model?: Model;
  /** The tensors of the file that `model` lacks, because they cannot be represented. */
  readonly unread?: readonly string[];
  /** Its content, if it is a text. */
  readonly text?: string;
  /** Why its weights cannot be read, if it is damaged. */
  readonly damage?: string;
}

const TEXT_NAME =
  /\.(json|jsonl|txt|md|rst|ya?ml|toml|csv|tsv|jinja|tiktoken|vocab|model|bpe|codes|sig|asc|pub|log|svg|bib|cff)$|^(\.git\w+|licen[cs]e[\w.-]*|copying|notice|readme|latest)$/i;
/** How an audit opens a checkpoint. */
export const AUDIT_OPEN_OPTIONS = { formats: FORMATS, asStored: true, mmap: false, skipUnsupported: true } as const;
/** Keys by which transformers' configurations ask for code to be imported. */
const CODE_KEYS = ["auto_map", "custom_pipelines"];

/**
 * Classifies a file by its content. One that cannot be read to its end is `unknown`. `isData` is set if a model names
 * the file as its external data.
 */
export function examine(path: string, { dequantize, isData }: { dequantize?: boolean; isData: boolean }): FileReport {
  let file: OpenFile | undefined;
  try {
    file = new OpenFile(path);
    const extent = extentOf(file);
    const name = basename(path);
    const head = headOf(extent, SNIFF_BYTES);
    const format = detect(FORMATS, head, path);
    if (CODE_NAME.test(name) || (/^(#!|\x7fELF)/.test(head) && format !== SAFETENSORS)) {
      return { loading: { need: "code", detail: "a program or its source" } };
    }
    if (name.endsWith(".distcp") && exists(within(dirname(path), ".metadata"))) {
      return { loading: { need: "pickle", detail: "one rank's pickles of a PyTorch distributed checkpoint" } };
    }
    // A file whose format has no pickles may still run as one.
    const disguised = format?.kind === "file" && format.tier === PICKLE.tier ? undefined : examineAsPickle(extent);
    if (disguised) return disguised;
    if (format === SAFETENSORS) {
      return { loading: { need: "tensor-data", detail: format.name }, model: open(path, { mmap: false }) };
    }
    if (format?.kind === "file") return examineCheckpoint(path, extent, { format, dequantize });
    if (format && !(isData && format.isData)) {
      return { loading: { need: "unknown", detail: `${format.name}, which we do not read` } };
    }
    return examineOther(name, extent, isData);
  } catch (error) {
    return unreadable(error, new PickleUsage());
  } finally {
    file?.close();
  }
}

function globalsOf(usage: PickleUsage): Pick<Loading, "globals" | "globalsBeyond"> {
  return usage.globals.size === 0 ? {} : { globals: [...usage.globals].sort(), globalsBeyond: globalsBeyond(usage) };
}

function unreadable(error: unknown, usage: PickleUsage): FileReport {
  if (!(error instanceof TensorfileError || error instanceof Fault)) throw error;
  return { loading: { need: "unknown", detail: error.message, ...globalsOf(usage) }, damage: error.message };
}

/** Records in `usage` what the pickles in `extent` use, up to the first error. */
function scanPickles(extent: Extent, usage: PickleUsage): void {
  try {
    for (const cursor = new Cursor(extent); cursor.position < extent.byteLength;) readPickle(cursor, usage);
  } catch (error) {
    if (!(error instanceof Fault)) throw error;
  }
}

function examineCheckpoint(
  path: string,
  extent: Extent,
  { format, dequantize }: { format: FileFormat; dequantize?: boolean },
): FileReport {
  const usage = new PickleUsage();
  let model: Model | undefined;
  try {
    const parts = format.split?.filesAmong([basename(path)]) ?? [];
    if (parts.indexOf(basename(path)) > 0) {
      // A split model is examined through its first part, which also reports any other that is missing.
      if (!exists(within(dirname(path), parts[0]))) throw missingFiles([parts[0]]);
      return { loading: format.loaderNeed(format.split!.read(extent, basename(path)) as Container, usage) };
    }
    const { catalog, summary, containers: [container] } = openOnDisk(path, {
      ...AUDIT_OPEN_OPTIONS,
      usage,
      dequantize,
    });
    model = new Model(catalog);
    for (const _ of checkMembers(container.members));
    for (const pickle of container.unreadPickles) readPickle(new Cursor(pickle), usage);
    const unread = summary.skipped.map((tensor) => tensor.path);
    if (basename(path) === ".metadata" && model.size === 0) {
      model.close();
      model = openCheckpoint(dirname(path), { mmap: false, skipUnsupported: true });
    }
    return { loading: { ...format.loaderNeed(container, usage), ...globalsOf(usage) }, model, unread };
  } catch (error) {
    model?.close();
    // A loader may go on to run pickles that follow the first, so report their globals too.
    if (!headOf(extent, 2).startsWith("PK")) scanPickles(extent, usage);
    return unreadable(error, usage);
  }
}

/**
 * Reports a file that would call a global if it were unpickled. A pickle needs no signature, so a text or even a valid
 * safetensors file can be one too. An ordinary file may parse as a few opcodes, but not as a call of a named global.
 */
function examineAsPickle(extent: Extent): FileReport | undefined {
  const usage = new PickleUsage();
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

function examineOther(name: string, extent: Extent, isData: boolean): FileReport {
  const head = headOf(extent, SNIFF_BYTES);
  const other = nameWrongFile(bytesOf(partOf(extent, 0, head.length)));
  if (head.startsWith("version https://git-lfs") || name.endsWith(".safetensors")) {
    return unreadable(other ?? new Fault("truncated", "it is a damaged safetensors file."), new PickleUsage());
  }
  const plain = plainFileOf(name, extent);
  if (plain) return { loading: { need: "document", detail: plain } };
  const isText = TEXT_NAME.test(name) || isChecksumList(name);
  // A model can name any file as its data, which must not exempt a configuration from the check for code.
  if (isData && !isText) return { loading: { need: "tensor-data", detail: "the data of a model beside it" } };
  if (!isText || extent.byteLength > MAX_INDEX_BYTES) {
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
    // A vocabulary may have these keys as tokens, but their values are then numbers.
    parsePythonJson(text, (found, value) => {
      if (CODE_KEYS.includes(found) && typeof value === "object" && value !== null) key = found;
      return value;
    });
  } else if (/\.ya?ml$/i.test(name)) key = /!!python\/[\w/]+/.exec(text)?.[0];
  return key
    ? { need: "code", detail: `its ${key} asks the loader to import code` }
    : { need: "document", detail: "text" };
}
