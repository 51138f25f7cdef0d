// A model of any format, as the page shows it.
import { type AnyModel, type Blobs, openModel, type Wait } from "../../src/browser.ts";
import { Activity } from "./activity.ts";
import { counted } from "./dom.ts";

const { compare } = new Intl.Collator("en", { numeric: true });

/** A tensor. */
export interface Row {
  readonly name: string;
  /** Its dtype, or GGUF's name for its blocks. Without one, `problem` says what it is. */
  readonly type?: string;
  readonly shape?: readonly number[];
  readonly byteLength: number;
  readonly byteOffset?: number;
  readonly path?: string;
  readonly problem?: string;
}

export interface Shown {
  readonly name: string;
  readonly format: string;
  readonly notes: readonly string[];
  readonly rows: readonly Row[];
  readonly metadata: readonly (readonly [key: string, value: string])[];
  /** The bytes that measuring a tensor downloads, if it is not local. They are infinite if that may be the whole file. */
  costOf(row: Row): number | undefined;
  /** The model that has the values of a tensor. */
  holderOf(row: Row, signal: AbortSignal): Promise<AnyModel>;
}

export async function openShown(input: Blobs | string, given: string, signal: AbortSignal): Promise<Shown> {
  let ignoresRanges = false;
  let decoded: AnyModel | undefined;
  function onWait(wait: Wait): void {
    ignoresRanges ||= wait.kind === "no-ranges" && !wait.path.endsWith(".json");
    Activity.current?.showWait(wait);
  }
  const options = { skipUnsupported: true, onWait };
  const model = await openModel(input, { ...options, signal });
  const { format, notes, skipped, prefix = "", wrapperPrefix = "" } = model.summary;
  const rows: Row[] = [
    ...Array.from(model.keys(), (name) => model.info(name)).map((info) => ({ ...info, type: info.dtype })),
    ...skipped.map(({ path, what, packed }) => ({ name: path, byteLength: 0, ...packed, problem: `It is ${what}.` })),
  ];
  const paths = [...new Set(rows.flatMap(({ path }) => path ?? []))];
  const dropped = (prefix && `${prefix}.`) + wrapperPrefix;
  return {
    name: typeof input === "string" || paths.length === 0 ? given : nameOf(paths),
    format,
    notes: [
      ...notes,
      ...dropped ? [`In the file, every name starts with "${dropped}".`] : [],
      ...ignoresRanges ? ["This server ignores ranges, so reaching a tensor downloads all that comes before it."] : [],
    ],
    rows: rows.sort((a, b) => compare(a.name, b.name)),
    metadata: metadataOf(model),
    costOf({ byteLength, byteOffset = Infinity }) {
      if (typeof input !== "string" || input.startsWith("blob:")) return undefined;
      // A member of an archive is read once more for its CRC.
      return ignoresRanges
        ? byteOffset + byteLength
        : byteLength * (/^(pytorch|torchscript|npz)$/.test(format) ? 2 : 1);
    },
    async holderOf({ name, problem, shape }, signal) {
      if (problem && shape) decoded ??= await openModel(input, { ...options, dequantize: true, signal });
      if (problem && !decoded?.has(name)) throw new Error(`Its values cannot be shown. ${problem}`);
      return problem ? decoded! : model;
    },
  };
}

function nameOf(paths: readonly string[]): string {
  const [first] = paths.toSorted(compare);
  return paths.length === 1 ? first : `${first} and ${counted(paths.length - 1, "more file")}`;
}

/** What the file itself says beside its tensors. */
function metadataOf({ summary: { format, gguf, others }, metadata }: AnyModel): Shown["metadata"] {
  if (format === "safetensors") return Object.entries(metadata).sort(([a], [b]) => compare(a, b));
  if (!gguf) return others.map(({ path, what }) => [path, what]);
  return Object.entries(gguf).map(([key, { value }]) =>
    Array.isArray(value) ? [`${key} (${counted(value.length, "item")})`, value.join(", ")] : [key, String(value)]
  );
}
