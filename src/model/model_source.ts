import { JOB_OPTIONS, type JobOptions } from "../engine/job_options.ts";
import { checkDtype, type Dtype } from "../format/dtype.ts";
import type { ByName } from "../format/entries.ts";
import { explain, Fault } from "../format/errors.ts";
import type { Metadata } from "../format/header_scanner.ts";
import { checkOptions, mustBe } from "../format/options.ts";
import { quote } from "../format/text.ts";
import { infoOf, type Part, type TensorInfo } from "../listing/part.ts";
import { readParts, readPartSync } from "../listing/read.ts";
import { INSPECT } from "../tensor/inspect.ts";
import type { SliceSpec } from "../tensor/region.ts";
import { adopt, type Tensor } from "../tensor/tensor.ts";
import { batchesOf } from "./batches.ts";
import type { Catalog } from "./catalog.ts";
import { notFound } from "./choices.ts";
import { formatModel } from "./inspect.ts";
import { metadataOf, selectParts, selectTensors } from "./select.ts";
import { SELECT_OPTIONS, type SelectOptions } from "./select_options.ts";

/** What to read, and how to follow the job. */
export interface ReadOptions extends SelectOptions, JobOptions {
  /** Puts the copies in `SharedArrayBuffer`s, so that their `bytes` reach a Worker through `postMessage` uncopied. */
  readonly shared?: boolean;
}

/** The result of a `read` that was given dtypes by name. */
export type TensorsByName<Dtypes extends Readonly<Record<string, Dtype>>> =
  & {
    get<Name extends keyof Dtypes>(name: string extends keyof Dtypes ? never : Name): Tensor<Dtypes[Name]> | undefined;
  }
  & Map<string, Tensor>;

/** The private state of a `ModelSource`, for the library's own use. */
export interface Contents {
  readonly catalog: Catalog;
  readonly parts: ByName<Part>;
}

let contents: (source: ModelSource) => Contents;

/**
 * Named tensors: a model, a selection from one, or a computed one. If they are remote or in a blob, the synchronous
 * methods throw: `get`, `slice` and `for...of`.
 */
export class ModelSource implements Disposable, Iterable<[string, Tensor]>, AsyncIterable<[string, Tensor]> {
  readonly #catalog: Catalog;
  readonly #parts: ByName<Part>;
  readonly #ownsFiles: boolean;
  #isClosed = false;
  #metadata: Metadata | undefined;

  static {
    contents = (source) => {
      source.#checkOpen();
      return { catalog: source.#catalog, parts: source.#parts };
    };
  }

  /** @ignore */
  constructor(
    catalog: Catalog,
    parts: ByName<Part>,
    { ownsFiles = parts === catalog.tensors }: { ownsFiles?: boolean } = {},
  ) {
    this.#catalog = catalog;
    this.#parts = parts;
    this.#ownsFiles = ownsFiles;
  }

  /** The header's `__metadata__`, empty if there is none. For shards, what they all agree on. */
  get metadata(): Metadata {
    this.#metadata ??= metadataOf(this.#parts, this.#catalog);
    return this.#metadata;
  }

  /** The number of tensors. */
  get size(): number {
    return this.#parts.size;
  }

  /** The tensors' names, in the order of the header. */
  keys(): IteratorObject<string, undefined> {
    return this.#parts.keys();
  }

  /** Whether there is a tensor of that name. */
  has(name: string): boolean {
    return this.#parts.has(name);
  }

  /** Describes a tensor without reading it. */
  info(name: string): TensorInfo {
    return infoOf(name, this.#partOf(name));
  }

  /**
   * A tensor, with the same memory each time: a view of the file, unless it is cut, cast or computed. Writing to it
   * changes this process's copy, never the file, and later reads and saves include the edit. With `dtype`, it throws
   * `dtype-mismatch` for any other.
   */
  get<D extends Dtype = Dtype>(name: string, dtype?: D): Tensor<D> {
    const part = this.#partOf(name);
    if (dtype === undefined || dtype === part.dtype) return this.#handOut(name, part) as Tensor<D>;
    if (typeof dtype !== "string") throw mustBe("The dtype of get()", "a string", dtype, "To cast, use to().");
    checkDtype(dtype);
    const detail = `the tensor ${quote(name)} is ${part.dtype}, not ${dtype}. To cast it, use to().`;
    throw explain("read from", new Fault("dtype-mismatch", detail, name), this.#catalog);
  }

  /**
   * A copy of part of a tensor, as `Tensor.slice` takes it. Only its pages are read, so the tensor may be of any size.
   */
  slice(name: string, ...specs: readonly SliceSpec[]): Tensor {
    const part = contentsOf(tensorsOf(this, { names: [name], slices: () => specs })).parts.get(name)!;
    try {
      return adopt(part.dtype, part.shape, readPartSync(name, part));
    } catch (error) {
      throw explain("read from", error, this.#catalog);
    }
  }

  /** Narrows, slices, casts or renames. Only the description changes: nothing is read yet. */
  select(options: SelectOptions = {}): ModelSource {
    checkOptions("select()", options, SELECT_OPTIONS);
    const selection = new ModelSource(this.#catalog, this.#select(options), { ownsFiles: false });
    selection.#isClosed = this.#isClosed;
    return selection;
  }

  /**
   * With a `dtype` function that always returns a float, every tensor is cast, integers too, so the result has that
   * type.
   */
  read<D extends "F64" | "F32" | "F16" | "BF16">(
    options: Omit<ReadOptions, "dtype" | "keep"> & {
      readonly dtype: (name: string, info: TensorInfo) => D;
      readonly keep?: undefined;
    },
  ): Promise<Map<string, Tensor<D>>>;
  /** With a record of dtypes, the tensors that it names have those types in the result. */
  read<const Dtypes extends Readonly<Record<string, Dtype>>>(
    options: ReadOptions & { readonly dtype: Dtypes; readonly keep?: undefined; readonly rename?: undefined },
  ): Promise<TensorsByName<Dtypes>>;
  /**
   * Reads copies of the tensors into memory, on all cores. They are aligned, and no longer depend on the file. A single
   * `dtype` leaves integers and quantized weights as they are, scales included, so check each tensor's own.
   */
  read(options?: ReadOptions): Promise<Map<string, Tensor>>;
  async read(options: ReadOptions = {}): Promise<Map<string, Tensor>> {
    checkOptions("read()", options, { ...SELECT_OPTIONS, ...JOB_OPTIONS, shared: true });
    this.#checkOpen();
    try {
      return await readParts(this.#select(options), this.#catalog.files, options);
    } catch (error) {
      throw explain("read", error, this.#catalog);
    }
  }

  /** Each name with what `get` gives for it, in the order of the header. */
  *[Symbol.iterator](): IteratorObject<[string, Tensor], undefined> {
    const parts = this.#parts.values();
    for (const name of this.#parts.keys()) yield [name, this.#handOut(name, parts.next().value!)];
  }

  /** The pairs of a name and a tensor, as `Map.entries` gives them. */
  entries(): IteratorObject<[string, Tensor], undefined> {
    return this[Symbol.iterator]();
  }

  /** The tensors alone. */
  values(): IteratorObject<Tensor, undefined> {
    return this.entries().map(([, tensor]) => tensor);
  }

  /**
   * Each name with a copy of its tensor, in the order of the header. It reads in batches, and works for remote models
   * too.
   */
  async *[Symbol.asyncIterator](): AsyncIterableIterator<[string, Tensor]> {
    for (const batch of batchesOf(this.#parts)) {
      this.#checkOpen();
      yield* await new ModelSource(this.#catalog, batch).read();
    }
  }

  /**
   * Lets go of the files, and deletes any that were downloaded for it. Tensors that were handed out stay valid, and
   * jobs under way finish. A selection or a computed model leaves the model that it came from open.
   */
  close(): void {
    this.#isClosed = true;
    if (!this.#ownsFiles) return;
    this.#catalog.files.close();
    this.#catalog.handouts.clear();
  }

  /** Closes it at the end of a `using` block. */
  [Symbol.dispose](): void {
    this.close();
  }

  /** @ignore */
  get [Symbol.toStringTag](): string {
    return "Model";
  }

  /** @ignore */
  [INSPECT](depth: number | null): string {
    const { label, files } = this.#catalog;
    const isClosed = files.isClosed() || this.#isClosed;
    return formatModel(this.#parts, { label, isClosed, metadata: this.metadata, isBrief: (depth ?? 0) < 0 });
  }

  #checkOpen(): void {
    if (!this.#isClosed && !this.#catalog.files.isClosed()) return;
    throw new TypeError(`Cannot read from ${this.#catalog.label}: it is closed. Tensors taken before that stay valid.`);
  }

  #partOf(name: string): Part {
    const part = this.#parts.get(name);
    if (!part) throw explain("read from", notFound(name, this.#parts), this.#catalog);
    return part;
  }

  #handOut(name: string, part: Part): Tensor {
    this.#checkOpen();
    try {
      return this.#catalog.handouts.get(name, part);
    } catch (error) {
      throw explain("read from", error, this.#catalog);
    }
  }

  #select(options: SelectOptions): ByName<Part> {
    return selecting(this.#catalog, () => selectParts(this.#parts, options, this.#catalog));
  }
}

function selecting<T>(catalog: Catalog, select: () => T): T {
  try {
    return select();
  } catch (error) {
    throw explain("select from", error, catalog);
  }
}

/** Like `select`, but treats every tensor as plain: a quantized weight is sliced as stored, without its companions. */
export function tensorsOf(source: ModelSource, options: Pick<SelectOptions, "names" | "slices">): ModelSource {
  const { catalog, parts } = contentsOf(source);
  return new ModelSource(catalog, selecting(catalog, () => selectTensors(parts, options)), { ownsFiles: false });
}

/** The catalog and the parts of `source`. Throws if it is closed, or is not a model. */
export function contentsOf(source: ModelSource): Contents {
  if (source instanceof ModelSource) return contents(source);
  const advice = typeof source === "string" || (source as unknown) instanceof URL
    ? "Pass open(path), or await openRemote(url)."
    : `For tensors in memory, pass deserialize(${ArrayBuffer.isView(source) ? "bytes" : "serialize(tensors)"}).`;
  throw mustBe("The model", "one that was opened, or a selection from one", source, advice);
}
