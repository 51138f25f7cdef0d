// The reverse of a split: each tensor from its shares.

import type { JobOptions } from "../engine/job_options.ts";
import { areIdentical } from "../engine/scan.ts";
import type { Resolved } from "../engine/source.ts";
import { Fault } from "../format/errors.ts";
import { type Description, elementCount } from "../format/shape.ts";
import { formatShape, quote } from "../format/text.ts";
import { originOf, type Part, resolve } from "../listing/part.ts";
import { axisChooser } from "../model/choices.ts";
import { contentsOf, type ModelSource } from "../model/model_source.ts";
import type { Split } from "../model/select_options.ts";
import { bytesAt, concatOf } from "../tensor/expression.ts";
import type { OutputTensor } from "../write/inputs.ts";
import { companionsOf } from "./scales.ts";

/** The tensors of the model whose `ranks` these are. Throws a `Fault`. */
export async function joinRanks(
  ranks: readonly ModelSource[],
  rule: Split["axis"],
  { signal }: JobOptions,
): Promise<OutputTensor[]> {
  const all = ranks.map(contentsOf);
  const items: OutputTensor[] = [];
  const labelOf = (rank: number): string => all[rank].catalog.label;
  const copies: { name: string; rank: number; first: Resolved; other: Resolved }[] = [];
  for (const [rank, source] of ranks.entries()) {
    const odd = source.keys().find((name) => !ranks[0].has(name)) ?? ranks[0].keys().find((name) => !source.has(name));
    if (odd !== undefined) {
      throw new Fault(
        "tensor-not-found",
        `the tensor ${quote(odd)} is in only one of ${labelOf(0)} and ${labelOf(rank)}.`,
        odd,
      );
    }
  }
  const quantized = new Set(
    ranks.flatMap((source) =>
      [...companionsOf(source)].flatMap(([name, companions]) =>
        companions.length > 0 ? [name, ...companions.map(({ tensor }) => tensor.name)] : []
      )
    ),
  );
  const parts = all.at(0)?.parts ?? new Map<string, Part>();
  const axisOf = axisChooser(rule, parts);
  for (const [name, part] of parts) {
    const shares = all.map(({ parts }) => resolve(parts.get(name)!));
    const [first] = shares;
    const axis = axisOf(name, part) ?? null;
    const rest = ({ dtype, shape }: Description): string => `${dtype} ${axis === null ? shape : shape.with(axis, 0)}`;
    const unlike = shares.findIndex((share) =>
      share.shape.length !== first.shape.length || rest(share) !== rest(first)
    );
    if (unlike >= 0) {
      const [one, other] = [0, unlike].map((rank) =>
        `${shares[rank].dtype} ${formatShape(shares[rank].shape)} in ${labelOf(rank)}`
      );
      const detail = `the tensor ${quote(name)} is ${one} and ${other}, ${
        axis === null ? "and has no axis to be joined along" : `which do not join along axis ${axis}`
      }.`;
      throw new Fault("unsupported-job", detail, name);
    }
    if (axis === null) copies.push(...shares.slice(1).map((other, i) => ({ name, rank: i + 1, first, other })));
    else if (quantized.has(name)) {
      throw new Fault(
        "scaled-weight",
        `${quote(name)} belongs to a quantized weight, whose scales may differ by rank. Dequantize each rank first.`,
        name,
      );
    }
    const content = axis === null ? first : joined(name, shares, axis);
    const { dtype, shape, byteLength } = content;
    items.push({ name, dtype, shape, byteLength, content, listing: originOf(part).listing });
  }
  const results = await areIdentical(copies.map(({ first }) => first), copies.map(({ other }) => other), { signal });
  const { name, rank } = copies[results.indexOf(false)] ?? {};
  if (name === undefined) return items;
  throw new Fault(
    "unsupported-job",
    `the tensor ${quote(name)} differs between ${labelOf(0)} and ${
      labelOf(rank)
    }, so it is no copy. To join it, name it in the option axis.`,
    name,
  );
}

function joined(name: string, shares: readonly Resolved[], axis: number): Resolved {
  const filled = shares.filter(({ byteLength }) => byteLength > 0);
  if (filled.length === 0) return bytesAt(new Uint8Array(), 0, concatOf(shares, axis));
  if (filled.every(({ byteLength, shape }) => byteLength % elementCount(shape.slice(0, axis)) === 0)) {
    return concatOf(filled, axis);
  }
  throw new Fault("unsupported-job", `the rows of ${quote(name)} do not end on whole bytes.`, name);
}
