// Groups the tensors of an image adapter by the module that they change, and says what each group does to it.

import { splitEnding, type TensorRole } from "../../../architectures/image_adapters.ts";
import { elementCount } from "../../../format/shape.ts";
import { quote } from "../../../format/text.ts";
import type { Unresolved } from "../../../listing/part.ts";
import { transposed } from "../../../tensor/view.ts";
import { adapterFault, type Delta, type DenseDelta, type LowRankDelta, type Magnitude } from "../change.ts";

/** The tensors that an adapter has for one module. */
export type ModuleTensors = ReadonlyMap<TensorRole, { readonly from: string; readonly values: Unresolved }>;

/** A change that has not found its place yet. */
export type ModuleUpdate =
  & { readonly from: string; readonly parameter: "weight" | "bias"; readonly isEmbedding?: boolean }
  & (
    | { readonly delta: Delta; readonly scale: number; readonly magnitude?: Magnitude }
    | { readonly replacement: Unresolved }
  );

/** Groups `tensors` by module. `others` are the names whose endings are unknown. Throws a `Fault`. */
export function groupByModule(
  tensors: ReadonlyMap<string, Unresolved>,
): { modules: Map<string, ModuleTensors>; others: string[] } {
  const modules = new Map<string, Map<TensorRole, { from: string; values: Unresolved }>>();
  const others: string[] = [];
  for (const [from, values] of tensors) {
    const { module, role } = splitEnding(from) ?? {};
    if (module === undefined || role === undefined) {
      others.push(from);
      continue;
    }
    const group = modules.get(module) ?? new Map();
    if (group.has(role)) throw adapterFault(from, `has the same role as ${quote(group.get(role).from)}`);
    modules.set(module, group.set(role, { from, values }));
  }
  return { modules, others };
}

/** Hands out each tensor of a module once, so that one that nothing has used shows. */
class UnusedTensors {
  readonly #left: Map<TensorRole, { from: string; values: Unresolved }>;
  /** The name that stands for the module's factors in messages. */
  readonly from: string;

  constructor(tensors: ModuleTensors) {
    this.#left = new Map(tensors);
    const entries = [...tensors];
    this.from = (entries.find(([role]) => /^(?:down|embeddingDown|hada|lokr)/.test(role)) ?? entries[0])[1].from;
  }

  has(...roles: TensorRole[]): boolean {
    return roles.some((role) => this.#left.has(role));
  }

  take(role: TensorRole): Unresolved | undefined {
    const values = this.#left.get(role)?.values;
    this.#left.delete(role);
    return values;
  }

  need(role: TensorRole): Unresolved {
    const values = this.take(role);
    if (!values) throw adapterFault(this.from, "lacks a factor");
    return values;
  }

  checkAllUsed(): void {
    const [left] = this.#left.values();
    if (left) throw adapterFault(left.from, "lacks a factor, or does not go with the other tensors of its layer");
  }
}

/** What the `tensors` of one module do to it. `scaleOf` gives the scale for its factors' rank. Throws a `Fault`. */
export function updatesOf(tensors: ModuleTensors, scaleOf: (rank: number) => number): ModuleUpdate[] {
  const unused = new UnusedTensors(tensors);
  const updates: ModuleUpdate[] = [];
  function addDense(role: TensorRole, parameter: "weight" | "bias", scale: number): void {
    const values = unused.take(role);
    if (values) updates.push({ from: tensors.get(role)!.from, parameter, delta: { kind: "dense", values }, scale });
  }

  const isEmbedding = unused.has("embeddingDown");
  const factors = factorsOf(unused);
  if (factors) {
    const { delta, rank } = factors;
    const scale = rank === undefined ? 1 : scaleOf(rank);
    const magnitude = isEmbedding ? undefined : magnitudeOf(unused);
    updates.push({ from: unused.from, parameter: "weight", isEmbedding, delta, scale, magnitude });
    addDense("upBias", "bias", scale);
  }
  addDense("weightDiff", "weight", 1);
  addDense("biasDiff", "bias", 1);
  const replacement = unused.take("newWeight");
  if (replacement) updates.push({ from: tensors.get("newWeight")!.from, parameter: "weight", replacement });
  if (updates.length > 0) unused.take("alpha");
  unused.checkAllUsed();
  return updates;
}

/** The delta of a LoRA, LoHa or LoKr, and the rank that its alpha is divided by. LoKr may have none. */
function factorsOf(unused: UnusedTensors): { delta: Delta; rank?: number } | undefined {
  const rankOf = ({ down }: LowRankDelta): number => down.shape[0];
  if (unused.has("down", "up", "embeddingDown")) {
    const isEmbedding = unused.has("embeddingDown");
    const up = unused.need(isEmbedding ? "embeddingUp" : "up");
    const down = unused.need(isEmbedding ? "embeddingDown" : "down");
    const delta: LowRankDelta = { kind: "lowRank", up, down, mid: unused.take("mid") };
    return { delta, rank: rankOf(delta) };
  }
  if (unused.has("hada_w1_a", "hada_w1_b")) {
    const factors = [lycorisProduct(unused, "hada", 1), lycorisProduct(unused, "hada", 2)] as const;
    return { delta: { kind: "hadamard", factors }, rank: rankOf(factors[0]) };
  }
  if (!unused.has("lokr_w1", "lokr_w1_a")) return undefined;
  const factors = [kroneckerFactor(unused, 1), kroneckerFactor(unused, 2)] as const;
  const product = factors.findLast((factor) => factor.kind === "lowRank");
  return { delta: { kind: "kronecker", factors }, rank: product && rankOf(product) };
}

function lycorisProduct(unused: UnusedTensors, kind: "hada" | "lokr", side: 1 | 2): LowRankDelta {
  const first = unused.need(`${kind}_w${side}_a`);
  const mid = unused.take(`${kind}_t${side}`);
  // Beside a Tucker core, the first factor is stored as rank by outputs.
  const up = mid && first.shape.length === 2 ? transposed(first) : first;
  return { kind: "lowRank", up, down: unused.need(`${kind}_w${side}_b`), mid };
}

function kroneckerFactor(unused: UnusedTensors, side: 1 | 2): DenseDelta | LowRankDelta {
  const values = unused.take(`lokr_w${side}`);
  return values ? { kind: "dense", values } : lycorisProduct(unused, "lokr", side);
}

/** PEFT's magnitudes are always those of the outputs. The shape of LyCORIS's says which axis they are for. */
function magnitudeOf(unused: UnusedTensors): Magnitude | undefined {
  const peft = unused.take("magnitude");
  if (peft) return { values: peft, axis: "outputs" };
  const values = unused.take("doraScale");
  return values && { values, axis: values.shape[0] === elementCount(values.shape) ? "outputs" : "inputs" };
}

/** How many outputs the layer has that `update` is for, and how many weights for each. */
export function sizeOf(update: ModuleUpdate): readonly [outputs: number, inputs: number] {
  return sizeOfDelta("delta" in update ? update.delta : { kind: "dense", values: update.replacement });
}

function sizeOfDelta(delta: Delta): readonly [outputs: number, inputs: number] {
  if (delta.kind === "dense") return [delta.values.shape[0] ?? 1, elementCount(delta.values.shape.slice(1))];
  if (delta.kind === "lowRank") {
    return [delta.up.shape[0], elementCount([...delta.down.shape.slice(1), ...delta.mid?.shape.slice(2) ?? []])];
  }
  const [first, second] = delta.factors.map(sizeOfDelta);
  return delta.kind === "hadamard" ? first : [first[0] * second[0], first[1] * second[1]];
}
