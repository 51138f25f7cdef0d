import type { Catalog } from "./catalog.ts";
import { ModelSource } from "./model_source.ts";

/** A whole model whose tensors can be read synchronously. */
export class Model extends ModelSource {
  /** @ignore */
  constructor(catalog: Catalog) {
    super(catalog, catalog.tensors);
  }
}
