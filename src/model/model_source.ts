import type { ByName } from "../format/entries.ts";
import { explain } from "../format/errors.ts";
import type { Metadata } from "../format/header_scanner.ts";
import type { Tensor } from "../tensor/tensor.ts";
import type { JobOptions } from "./execution.ts";
import { infoOf, type Part, type TensorInfo } from "./part.ts";
import { readParts } from "./read.ts";
import { notFound, type SelectOptions, selectParts } from "./select.ts";
import { type Catalog, checkOpen } from "./source.ts";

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

  static {
    contents = (source) => ({ catalog: source.#catalog, parts: source.#parts });
  }

  /** Used by the library. Get one from `open`, `deserialize` or `select`. */
  constructor(catalog: Catalog, parts: ByName<Part>) {
    this.#catalog = catalog;
    this.#parts = parts;
  }

  /** The header's `__metadata__`, empty if there is none. For shards, what they all agree on. */
  get metadata(): Metadata {
    return this.#catalog.metadata;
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
    if (!part) throw explain(`read from ${this.#catalog.label}`, notFound(name, this.#parts));
    return infoOf(name, part);
  }

  /** Narrows, slices, casts or renames. Only the description changes: nothing is read yet. */
  select(options: SelectOptions = {}): ModelSource {
    try {
      return new ModelSource(this.#catalog, selectParts(this.#parts, options, this.#catalog.tensors));
    } catch (error) {
      throw explain(`select from ${this.#catalog.label}`, error);
    }
  }

  /** Reads copies of the tensors into memory, on all cores. They are aligned, and no longer depend on the file. */
  async read(options: ReadOptions = {}): Promise<Map<string, Tensor>> {
    checkOpen(this.#catalog);
    try {
      return await readParts(this.select(options).#parts, this.#catalog, options);
    } catch (error) {
      throw explain(`read ${this.#catalog.label}`, error);
    }
  }
}

/** The inside of an open `source`, for jobs that consume its plan. */
export function contentsOf(source: ModelSource): Contents {
  const inside = contents(source);
  checkOpen(inside.catalog);
  return inside;
}
