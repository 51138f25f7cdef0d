// DCP in safetensors records neither the number of ranks nor the global shapes. If the last ranks' files are missing,
// it still looks like a model, only with shorter tensors. So we look for other evidence that all ranks are present.
import { EMBEDDINGS_NAME, HEAD_NAME } from "../../architectures/conventions.ts";
import type { Config } from "../../architectures/lookup.ts";
import { Fault } from "../../format/errors.ts";
import { membersOf } from "../../format/json.ts";
import { counted, formatShape, quote } from "../../format/text.ts";
import type { Fragment, GlobalTensor } from "./assemble.ts";

/** A tensor with the shape that its fragments add up to. */
export interface ShardedTensor extends GlobalTensor {
  readonly fragments: readonly Fragment[];
}

/** Throws a `Fault` unless the tensors or the configuration show that the run had just these `ranks`. */
export function checkNoRankIsMissing(tensors: readonly ShardedTensor[], ranks: number, config: Config): void {
  const text = new Map([...config, ...membersOf(config.get("text_config"))]);
  const stated = [text.get("vocab_size"), text.get("hidden_size") ?? text.get("d_model") ?? text.get("n_embd")];
  const tables = tensors.filter(({ name }) => EMBEDDINGS_NAME.test(name) || HEAD_NAME.test(name));
  const whole = tables.filter(({ shape }) => String(shape) === String(stated));
  if (ranks > 1 && whole.some((tensor) => nonEmptyFragmentsOf(tensor).length === ranks)) return;
  if (tensors.some((tensor) => showsLastRank(tensor, ranks))) return;
  const short = tables.find(({ shape }) => shape[0] < Number(stated[0]));
  if (short && whole.length === 0) {
    throw new Fault(
      "missing-shard",
      `its ${counted(ranks, "rank")} give ${quote(short.name)} the shape ${formatShape(short.shape)}, but its ` +
        `configuration has ${stated[0]} tokens. Copy the files of the last ranks from the machines that wrote them.`,
      short.name,
    );
  }
  throw new Fault(
    "missing-shard",
    `it has the files of ${counted(ranks, "rank")}, and nothing in it shows that the run had no more. ` +
      "Give the number of ranks with the option ranks.",
  );
}

function nonEmptyFragmentsOf({ fragments }: ShardedTensor): Fragment[] {
  return fragments.filter(({ expression }) => expression.byteLength > 0);
}

/**
 * Whether a tensor proves that no rank is missing. PyTorch cuts an axis into equal chunks, of which only the last may
 * be shorter. So a short chunk marks the last rank, unless one more rank would have given the same chunk size.
 */
function showsLastRank(tensor: ShardedTensor, ranks: number): boolean {
  const filled = nonEmptyFragmentsOf(tensor);
  return filled.length === ranks && tensor.shape.some((length, axis) => {
    const chunk = Math.ceil(length / ranks);
    const isChunk = ({ offsets, expression }: Fragment): boolean =>
      offsets[axis] % chunk === 0 && expression.shape[axis] === Math.min(chunk, length - offsets[axis]);
    const isCutHere = new Set(filled.map(({ offsets }) => offsets[axis])).size === ranks && filled.every(isChunk);
    return isCutHere && length % chunk !== 0 && Math.ceil(length / (ranks + 1)) < chunk;
  });
}
