// The configuration of a model that earlier jobs have computed, and that has not been saved.

import type { Config } from "../architectures/lookup.ts";
import type { Catalog } from "../model/catalog.ts";

/** The `stored` configuration of a model, with what those jobs have set, such as its class or its ties. */
export function withPendingEdit(stored: Config, { config }: Catalog): Config {
  return new Map([...stored, ...Object.entries(config.pendingEdit.values ?? {})]);
}
