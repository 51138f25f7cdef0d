// Adapters as PEFT saves them: tensors under the names of the loaded model's modules.

import { PEFT_PREFIX } from "../../architectures/adapters.ts";
import { ATTENTION_WEIGHT } from "../../architectures/conventions.ts";
import { wrappersOf } from "../../architectures/wrappers.ts";
import type { Unresolved } from "../../listing/part.ts";
import { adapterFault, type LayerPiece } from "./change.ts";
import { type BaseLayers, LayerFinder } from "./layer_finder.ts";
import type { ContextualChange } from "./merge_step.ts";
import {
  type CheckedScales,
  checkedScalesOf,
  type LoraScale,
  loraScalesOf,
  settingListOf,
  tokenIndicesOf,
} from "./peft.ts";
import { type FactorPair, parameterChanges } from "./peft_parameters.ts";
import { isMlx, readMlx } from "./read_mlx.ts";
import { type TaskHead, taskHeadOf } from "./task_head.ts";
import { withTransposition } from "./transposition.ts";
import type { UnmatchedTensors } from "./unmatched.ts";
import { isPerToken } from "./vocabulary.ts";

const FACTOR = /^(.*)\.(lora_[AB]\.weight|lora_B\.bias|lora_embedding_[AB]|lora_magnitude_vector(?:\.weight)?)$/s;
const TOKENS = /^(.*?)(?:\.token_adapter)?\.trainable_tokens_delta$/s;
/** The steps that PEFT's wrappers add to the name of what they wrap. */
const WRAPPED = /(?:\.token_adapter)?\.base_layer(?=\.|$)|\.modules_to_save(?=\.)|\.original_module(?=\.)/g;
/** A model's own state dict has the adapter's name after each of these steps, which `save_pretrained` leaves out. */
const ADAPTER_NAME = /(?<=\.(?:lora_\w+|modules_to_save|trainable_tokens_delta))\.default(?=\.|$)/g;
/** What only training needs: VeLoRA's projection, MonteCLoRA's sampler, and the old values of trainable tokens. */
const TRAINING_ONLY = /\.(?:lora_velora_\w+|lora_monteclora_\w+|trainable_tokens_original)(?:\.|$)/;

/** The name that a tensor of a model which PEFT has wrapped has in the plain model. */
export function plainNameOf(name: string): string {
  return withoutPrefix(name).replace(WRAPPED, "");
}

/** The changes that an adapter with these `settings` makes to `base`. Throws a `Fault`. */
export function readPeft(
  tensors: ReadonlyMap<string, Unresolved>,
  settings: ReadonlyMap<string, unknown>,
  base: BaseLayers,
  unmatched: UnmatchedTensors,
): ContextualChange[] {
  if (isMlx(settings)) return readMlx(tensors, settings, base, unmatched);
  const reader = new PeftReader(settings, base, unmatched);
  const { unwrap } = wrappersOf([...tensors.keys()].map(withoutPrefix));
  const nameOf = (from: string): string => unwrap(withoutPrefix(from)).replace(ADAPTER_NAME, "");
  const names = new Set(tensors.keys().map((from) => nameOf(from).replace(".modules_to_save.", ".")));
  // For one of `modules_to_save`, PEFT may also save the untrained original, which must be ignored.
  const isSuperseded = (name: string): boolean =>
    name.includes(".original_module.") && names.has(name.replace(".original_module.", "."));

  const modules = new Map<string, Map<string, NamedTensor>>();
  for (const [from, tensor] of tensors) {
    const name = nameOf(from);
    if (isSuperseded(name) || TRAINING_ONLY.test(name)) continue;
    const [, module, role] = FACTOR.exec(name) ?? [];
    const [, table] = TOKENS.exec(name) ?? [];
    if (module !== undefined) {
      if (!modules.has(module)) modules.set(module, new Map());
      modules.get(module)!.set(role.replace("_vector.weight", "_vector"), { from, tensor });
    } else if (table !== undefined) reader.addTokens(table, { from, tensor });
    else reader.addSaved(name, { from, tensor });
  }
  // Each of a module's `target_parameters` wraps it once more, so the longest name is that of the first.
  const wrappers = Map.groupBy(modules.keys(), (module) => module.replace(WRAPPED, ""));
  for (const [module, nested] of wrappers) {
    reader.addFactors(module, nested.sort((a, b) => b.length - a.length).map((name) => factorsOf(modules.get(name)!)));
  }
  const changes = withTransposition(reader.changes, base, settings.get("fan_in_fan_out") === true);
  return changes.map((change) => ({ ...change, trainedAs: reader.head?.modelClass }));
}

function withoutPrefix(name: string): string {
  return name.startsWith(PEFT_PREFIX) ? name.slice(PEFT_PREFIX.length) : name;
}

/** A tensor of an adapter, and its name there. */
interface NamedTensor {
  readonly from: string;
  readonly tensor: Unresolved;
}

/** The tensors that an adapter has for one module. */
interface ModuleFactors extends FactorPair {
  readonly isEmbedding: boolean;
  readonly magnitude?: Unresolved;
  readonly bias?: NamedTensor;
}

function factorsOf(roles: ReadonlyMap<string, NamedTensor>): ModuleFactors {
  const [{ from }] = roles.values();
  const isEmbedding = roles.has("lora_embedding_A");
  const down = roles.get(isEmbedding ? "lora_embedding_A" : "lora_A.weight")?.tensor;
  const up = roles.get(isEmbedding ? "lora_embedding_B" : "lora_B.weight")?.tensor;
  const magnitude = roles.get("lora_magnitude_vector")?.tensor;
  const bias = roles.get("lora_B.bias");
  if (!down || !up || roles.size !== [down, up, magnitude, bias].filter(Boolean).length) {
    throw adapterFault(from, "lacks its other factor");
  }
  return { from, up, down, isEmbedding, magnitude, bias };
}

/** Places the tensors of one adapter. */
class PeftReader {
  readonly changes: ContextualChange[] = [];
  readonly head: TaskHead | undefined;
  readonly #settings: ReadonlyMap<string, unknown>;
  readonly #base: BaseLayers;
  readonly #unmatched: UnmatchedTensors;
  readonly #finder: LayerFinder;
  readonly #scaleOf: (module: string) => LoraScale;
  readonly #checkedScaleOf: CheckedScales;
  readonly #isTying: boolean;
  /** The tensors of a new head, which may have factors too. */
  readonly #added = new Set<string>();

  constructor(settings: ReadonlyMap<string, unknown>, base: BaseLayers, unmatched: UnmatchedTensors) {
    this.#scaleOf = loraScalesOf(settings);
    this.#checkedScaleOf = checkedScalesOf(settings);
    this.#settings = settings;
    this.#base = base;
    this.#unmatched = unmatched;
    this.#finder = new LayerFinder(base);
    this.head = taskHeadOf(settings, base);
    this.#isTying = settings.get("ensure_weight_tying") === true;
  }

  addTokens(table: string, { from, tensor }: NamedTensor): void {
    const indices = tokenIndicesOf(this.#settings, table);
    if (!Array.isArray(indices)) throw adapterFault(from, "has no trainable_token_indices in the configuration");
    const pieces = this.#find(`${table}.weight`, from);
    if (pieces) this.changes.push({ from, pieces, rows: tensor, indices, isShared: true });
  }

  /** Adds a tensor that the adapter has whole: one of a saved module, a trained bias, or resized embeddings. */
  addSaved(wrapped: string, { from, tensor }: NamedTensor): void {
    const name = wrapped.replace(WRAPPED, "");
    const { head } = this;
    const hasLabels = head?.modelClass.extraLabelsOf(name) !== undefined;
    if (head?.isNew(name) || (hasLabels && !this.#finder.layer(name))) this.#added.add(name);
    const pieces = this.#find(name, from);
    if (!pieces) return;
    const isOfHead = this.#added.has(name) || hasLabels;
    // PEFT trains a copy of a saved module, and so leaves the layers that were tied to it as they were.
    const isCopy = wrapped.includes(".modules_to_save.") ||
      settingListOf(this.#settings, "modules_to_save").some((module) => name.includes(`${module}.`));
    this.changes.push({
      from,
      pieces,
      replacement: tensor,
      mayResize: isOfHead || isPerToken(pieces[0].target, this.#base.architecture),
      isShared: this.#isTying || !isCopy,
      isOfHead,
    });
  }

  /** Adds the factors of a module. It has several sets if several of its parameters are `target_parameters`. */
  addFactors(module: string, nested: readonly ModuleFactors[]): void {
    const context = { finder: this.#finder, base: this.#base, settings: this.#settings, scaleOf: this.#scaleOf };
    const ofParameters = parameterChanges(module, nested, context);
    if (ofParameters) {
      for (const change of ofParameters) this.changes.push(change);
      return;
    }
    for (const factors of nested) this.#addLayerFactors(module, factors);
  }

  #addLayerFactors(module: string, { from, up, down, isEmbedding, magnitude, bias }: ModuleFactors): void {
    const found = this.#finder.layer(`${module}.${ATTENTION_WEIGHT}`) ?? this.#find(`${module}.weight`, from);
    if (!found) return;
    const scale = this.#checkedScaleOf(module, { from, rank: down.shape[0], isDora: magnitude !== undefined });
    this.changes.push({
      from,
      pieces: isEmbedding ? found.map((piece) => ({ ...piece, isTransposed: true })) : found,
      delta: { kind: "lowRank", up, down },
      scale,
      magnitude: magnitude && { values: magnitude, axis: "outputs" },
      isShared: this.#isTying,
    });
    const pieces = bias && this.#find(`${module}.bias`, bias.from);
    if (pieces) this.changes.push({ from: bias.from, pieces, delta: { kind: "dense", values: bias.tensor }, scale });
  }

  #find(name: string, from: string): LayerPiece[] | undefined {
    const pieces = this.#added.has(name) ? [{ target: name }] : this.#finder.layer(name);
    if (!pieces) this.#unmatched.add(from, { wanted: name });
    return pieces;
  }
}
