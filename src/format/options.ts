// Checks of what a caller passes. Each message names the call that was probably meant.
import { UsageError } from "./errors.ts";
import { nearNames, quote } from "./text.ts";

/** The names of all options in `Options`. The compiler keeps such a record complete. */
export type Known<Options> = Readonly<Record<keyof Options, true>>;

/** What a value must be, in words, and the test for that. */
type ValueRule = readonly [wanted: string, test: (value: unknown) => boolean];

/** An option's name means one kind of value in every call. Options that are not here are checked where they are used. */
const KINDS: readonly (readonly [names: string, ...ValueRule])[] = [
  [
    "saturate overwrite snapshot keepShards mmap shared checksums checkCrcs skipUnsupported onlyWeights detached " +
    "headersOnly ignoreDtype ignoreMetadata replace requireLicence salvage values skipUnmatched",
    "true or false",
    (value) => typeof value === "boolean",
  ],
  ["variant fileName select sha256 signature like", "a string", (value) => typeof value === "string"],
  [
    "rank worldSize device minByteLength retries stallMs connections atol rtol groupSize ranks",
    "a number",
    (value) => typeof value === "number",
  ],
  ["keep include onProgress fetch shardUrl", "a function", (value) => typeof value === "function"],
  ["ignore allow", "an array", (value) => Array.isArray(value)],
  ["weights", "an array or a function", (value) => typeof value === "function" || Array.isArray(value)],
  ["names", "a list or a function", (value) => typeof value === "function" || isIterable(value)],
  ["allowUnexpected", "true, false or a function", (value) => ["boolean", "function"].includes(typeof value)],
  ["signal", "an AbortSignal", (value) => typeof (value as AbortSignal).throwIfAborted === "function"],
];
let kindByName: Map<string, ValueRule> | undefined;

/** Whether `value` is an object that can be iterated over. A string is not. */
export function isIterable(value: unknown): value is Iterable<unknown> {
  return typeof value === "object" && value !== null && Symbol.iterator in value;
}

/** Whether `value` is an object whose meaning is in its fields, unlike a `Map`, a `RegExp`, a promise or a model. */
export function isRecord(value: unknown): value is Readonly<Record<string, unknown>> {
  if (value?.constructor !== Object && Object.prototype.toString.call(value) !== "[object Object]") return false;
  return !(Symbol.iterator in (value as object) || Symbol.asyncIterator in (value as object));
}

/** The error for `what`, such as `"A shape"`, that is not as `wanted`. A value is never shown, since it may be a secret. */
export function mustBe(what: string, wanted: string, value: unknown, advice = ""): UsageError {
  const tag = Object.prototype.toString.call(value).slice(8, -1);
  const kind = typeof value === "object" && !["Object", "Array"].includes(tag) ? tag : tag.toLowerCase();
  const given = value === undefined || value === null ? value : `${/^[aeio]/i.test(kind) ? "an" : "a"} ${kind}`;
  const more = tag === "Promise" ? "Is an await missing?" : advice;
  return new UsageError(`${what} must be ${wanted}, not ${given}.${more && ` ${more}`}`);
}

/** A caller's `models` as an array. One model would pass for a list, since it can be iterated over. */
export function listOf<T>(models: Iterable<T>, what: string, call: string): T[] {
  if (isIterable(models) && !(Symbol.asyncIterator in models)) return [...models];
  throw mustBe(what, "a list", models, `Write ${call}.`);
}

/** Throws unless `options` has only `known` keys, with values of their kinds. A mistake would silently change the result. */
export function checkOptions(call: string, options: unknown, known: Readonly<Record<string, true>>): void {
  if (!isRecord(options)) throw mustBe(`The options of ${call}`, "an object", options, adviceFor(options, known));
  for (const key in options) {
    kindByName ??= new Map(KINDS.flatMap(([names, ...kind]) => names.split(" ").map((name) => [name, kind])));
    if (known[key] !== true) {
      const [near] = nearNames(key, Object.keys(known));
      throw new UsageError(`${call} has no option ${quote(key)}. ${near ? `Did you mean ${near}?` : namesIn(known)}`);
    }
    const kind = kindByName.get(key);
    const value = options[key];
    if (!kind || value === undefined || (value === null && key !== "names") || kind[1](value)) continue;
    const test = ["names", "keep", "include", "allowUnexpected"].includes(key) && testFor(value, key);
    throw mustBe(`The option ${key} of ${call}`, kind[0], value, test ? `Write ${key}: ${test}.` : "");
  }
}

function namesIn(known: object): string {
  return `It has: ${Object.keys(known).join(", ")}.`;
}

/** For a value that was passed in place of the options: the option that it is probably for. */
function adviceFor(value: unknown, known: Readonly<Record<string, true>>): string {
  if (value instanceof AbortSignal && known.signal) return "Write { signal }.";
  if (ArrayBuffer.isView(value) && known.out) return "Write { out }.";
  if (typeof value === "string" && /^(B?F|[IU])\d+(_\w+)?$/.test(value) && known.dtype) {
    return `Write { dtype: "${value}" }.`;
  }
  const test = known.names && testFor(value, "names");
  if (!test) return namesIn(known);
  return `Write { names: ${test} }${typeof value === "string" ? `, or use get(${quote(value)})` : ""}.`;
}

/** The code for the option `key` that picks the tensors which `value` seems to mean. */
function testFor(value: unknown, key: string): string | undefined {
  if (value instanceof RegExp) return `(name) => ${value}.test(name)`;
  if (typeof value === "string") return key === "names" ? `[${quote(value)}]` : `(name) => name === ${quote(value)}`;
  if (isIterable(value)) return key === "names" ? "list" : "(name) => list.includes(name)";
  return typeof value === "function" ? "test" : undefined;
}
