import { isIndexPath } from "../format/shard_index.ts";
import { contentsOf, type ModelSource } from "../model/model_source.ts";

/** Where a model came from. */
export interface ModelPath {
  /** Its file or its index. A URL is given without its query and its password. */
  readonly path: string;
  /** Whether that is an index, or a pipeline that has one. */
  readonly sharded: boolean;
}

/** Says where `model` came from. */
export function locationOf(model: ModelSource): ModelPath {
  const { path = "", components } = contentsOf(model).catalog;
  return { path, sharded: components?.values().some(({ path = "" }) => isIndexPath(path)) ?? isIndexPath(path) };
}
