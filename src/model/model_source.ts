import { JOB_OPTIONS, type JobOptions } from "../engine/job_options.ts";
import type { ByName } from "../format/entries.ts";
import { explain } from "../format/errors.ts";
import type { Metadata } from "../format/header_scanner.ts";
import { checkOptions } from "../format/options.ts";
import type { Tensor } from "../tensor/tensor.ts";
import { notFound } from "./choices.ts";
import { type Catalog, checkOpen } from "./listing.ts";
import { infoOf, type Part, type TensorInfo } from "./part.ts";
import { readParts } from "./read.ts";
import { metadataOf, selectParts, selectTensors } from "./select.ts";
import { SELECT_OPTIONS, type SelectOptions } from "./select_options.ts";

/** What to read, and how to follow the job. */
export interface ReadOptions extends SelectOptions, JobOptions {}

/** The inside of a `ModelSource`. */
export interface Contents {
  readonly catalog: Catalog;
  readonly parts: ByName<Part>;
}

let contents: (source: ModelSource) => Contents;

/** Named tensors that can be described, narrowed and read: a model, or a selection from one. */
export class ModelSource {
  readonly #catalog: Catalog;
  readonly #parts: ByName<Part>;
  #metadata: Metadata | undefined;

  static {
    contents = (source) => ({ catalog: source.#catalog, parts: source.#parts });
  }

  /** @ignore */
  constructor(catalog: Catalog, parts: ByName<Part>) {
    this.#catalog = catalog;
    this.#parts = parts;
  }

  /** The header's `__metadata__`, empty if there is none. For shards, what they all agree on. */
  get metadata(): Metadata {
    return this.#metadata ??= metadataOf(this.#parts, this.#catalog);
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
    const part = this.#parts.get(name);
    if (!part) throw explain("read from", notFound(name, this.#parts), this.#catalog);
    return infoOf(name, part);
  }

  /** Narrows, slices, casts or renames. Only the description changes: nothing is read yet. */
  select(options: SelectOptions = {}): ModelSource {
    checkOptions("select()", options, SELECT_OPTIONS);
    return new ModelSource(this.#catalog, this.#select(options));
  }

  /** Reads copies of the tensors into memory, on all cores. They are aligned, and no longer depend on the file. */
  async read(options: ReadOptions = {}): Promise<Map<string, Tensor>> {
    checkOptions("read()", options, { ...SELECT_OPTIONS, ...JOB_OPTIONS });
    checkOpen(this.#catalog);
    try {
      return await readParts(this.#select(options), this.#catalog, options);
    } catch (error) {
      throw explain("read", error, this.#catalog);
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

/** Like `select`, for looking at tensors one by one: a quantized weight is sliced as it is stored, and brings nothing along. */
export function tensorsOf(source: ModelSource, options: Pick<SelectOptions, "names" | "slices">): ModelSource {
  const { catalog, parts } = contentsOf(source);
  return new ModelSource(catalog, selecting(catalog, () => selectTensors(parts, options)));
}

/** The inside of an open `source`, for jobs that consume its plan. */
export function contentsOf(source: ModelSource): Contents {
  const inside = contents(source);
  checkOpen(inside.catalog);
  return inside;
}
