import type { KeyObject } from "node:crypto";
import { runSync } from "../engine/steps.ts";
import { checkOptions } from "../format/options.ts";
import type { Catalog } from "../model/catalog.ts";
import { Model } from "../model/model.ts";
import { contentsOf, type ModelSource } from "../model/model_source.ts";
import { checkedCatalog, checkedSelection, sealsOf } from "./checked_model.ts";
import { keyOf, nodeCryptography, type Trust } from "./keys.ts";
import type { Seal } from "./seal.ts";
import { TRUST_OPTIONS } from "./trust.ts";

/**
 * Checks the headers now, and gives a model that checks every byte as it delivers it: to `get`, which then gives a copy,
 * to `read`, `save` or a GPU. Only the chunks that hold those bytes are read. Throws `integrity`.
 *
 * ```ts
 * import { open } from "@tensorfile/tensorfile";
 * import { readKey } from "@tensorfile/tensorfile/integrity";
 *
 * using model = verified(open("signed.safetensors"), { key: readKey("release.pub") });
 * const share = await model.read({ split: { rank: 1, worldSize: 4, axis: 0 } });
 * ```
 */
export function verified(model: Model, trust: Trust): Model;
/** The same for a selection or a remote model. */
export function verified(model: ModelSource, trust: Trust): ModelSource;
export function verified(model: ModelSource, trust: Trust): ModelSource {
  checkOptions("verified()", trust ?? {}, TRUST_OPTIONS);
  const { catalog } = contentsOf(model);
  const seals = checkSeals(catalog, keyOf(trust ?? {}, "public"));
  const checked = checkedCatalog(catalog, seals);
  return model instanceof Model ? new Model(checked) : checkedSelection(model, checked);
}

/** Checks the headers of a model at once. Returns their seals. */
export function checkSeals(catalog: Catalog, key: KeyObject | undefined): Seal[] {
  return runSync(sealsOf(catalog, nodeCryptography(key)));
}
