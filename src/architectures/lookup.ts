// From a configuration to its architecture. The table is large, so it is loaded only when one is asked for.

import { Fault, UsageError } from "../format/errors.ts";
import { membersOf } from "../format/json.ts";
import { nearNames, quote, quoteSome } from "../format/text.ts";
import { Architecture } from "./architecture.ts";
import { withInnerModel } from "./inner_models.ts";
import { EMPTY_ROW, type ModelTypeRow, type RowDifference, rowIn } from "./row.ts";

/** The members of a `config.json`. */
export type Config = ReadonlyMap<string, unknown>;

type ModelTypeTable = Readonly<Record<string, RowDifference>>;

/** The architecture that a configuration names, if the table has it. */
export async function architectureOf(config: Config): Promise<Architecture | undefined> {
  const type = config.get("model_type");
  if (typeof type !== "string") return undefined;
  const { MODEL_TYPES } = await import("./model_types.ts");
  const row = rowIn(MODEL_TYPES, type);
  return row && new Architecture(type, withInnerModelsOf(config, row, MODEL_TYPES));
}

/** The architecture of a model that is to be loaded quantized, or that of the type `like`. Throws a `Fault`. */
export async function requireArchitecture(config: Config, like: string | undefined): Promise<Architecture> {
  const library = libraryOf(config);
  if (library) {
    const advice = library === "diffusers" ? " For ComfyUI, choose COMFY_FP8 or COMFY_INT8." : "";
    throw new Fault("unsupported-job", `it is a model of ${library}, which reads no compressed-tensors.${advice}`);
  }
  const { MODEL_TYPES, VERSIONS } = await import("./model_types.ts");
  const type = like ?? config.get("model_type");
  const architecture = await architectureOf(new Map([...config, ["model_type", type]]));
  if (architecture) return architecture;
  const near = nearNames(String(type), Object.keys(MODEL_TYPES));
  const hint = near.length > 0 ? ` Near types are ${quoteSome(near)}.` : "";
  const unknown = `${quote(String(type))} is none that transformers ${VERSIONS.transformers} has`;
  if (like !== undefined) throw new UsageError(`The model type ${unknown}.${hint}`);
  const cause = type === undefined ? "its configuration has no model_type" : `its model_type ${unknown}`;
  throw new Fault(
    "unsupported-job",
    `${cause}, so what a loader does with its tensors is not known. ` +
      `If it is built like a known type, name that with the option like.${hint}`,
  );
}

/** The library other than transformers that a configuration is for. */
export function libraryOf(config: Config): "diffusers" | "timm" | undefined {
  if (config.has("_diffusers_version") || (config.has("_class_name") && !config.has("model_type"))) return "diffusers";
  return config.has("pretrained_cfg") || config.get("model_type") === "timm_wrapper" ? "timm" : undefined;
}

/** An inner model of an unknown type gets no layers, so none of its tensors is quantized. */
function withInnerModelsOf(config: Config, row: ModelTypeRow, table: ModelTypeTable): ModelTypeRow {
  return Object.entries(row.parts).reduce((outer, [key, part]) => {
    const type = membersOf(config.get(key)).get("model_type");
    if (typeof type !== "string" || type === part.type) return outer;
    return withInnerModel(outer, part, rowIn(table, type) ?? EMPTY_ROW);
  }, row);
}
