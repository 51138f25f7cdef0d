// The part of a selection that changes dtypes.
import { checkDtype, type Dtype, FACTS, isWideFloat } from "../format/dtype.ts";
import { Fault, UsageError } from "../format/errors.ts";
import { checkOptions } from "../format/options.ts";
import { quote } from "../format/text.ts";
import { infoOf, originOf, type Part, partFrom, regionOf, type Stored } from "../listing/part.ts";
import type { Grouping, Weight } from "../quantized/grouping.ts";
import { isWeightParameter, MODEL_MARKER } from "../quantized/names.ts";
import { refusal, schemeOf } from "../quantized/scheme.ts";
import { scaledByBlocks } from "../tensor/block_scales.ts";
import { type Cast, castOf } from "../tensor/expression.ts";
import { checkCast } from "../tensor/routes.ts";
import type { Catalog } from "./catalog.ts";
import { type Chooser, chooser, type Parts } from "./choices.ts";
import type { PerTensor, SelectOptions } from "./select_options.ts";
import { contextOf, groupingOf, weightOf } from "./weights.ts";

/** Applies `dtype`, `dequantize`, `keep` and `saturate`. Its methods throw a `Fault`. */
export class Caster {
  readonly #options: SelectOptions;
  readonly #catalog: Catalog;
  readonly #grouping: Grouping<Stored>;
  /** Absent for a single dtype. */
  readonly #dtypeOf: Chooser<Dtype> | undefined;
  readonly #blockShape: readonly number[] | undefined;

  constructor(options: SelectOptions, parts: Parts, catalog: Catalog) {
    const { dtype, dequantize } = options;
    this.#options = options;
    this.#catalog = catalog;
    this.#grouping = groupingOf(catalog);
    // A constructor such as `Float32Array` is a function too. Check it as a dtype, which gives a helpful error.
    if (typeof dtype === "string" || Object.hasOwn(dtype ?? {}, "BYTES_PER_ELEMENT")) checkModelDtype(dtype as Dtype);
    else this.#dtypeOf = chooser("dtype", dtype as PerTensor<Dtype> | undefined, parts);
    if (!dequantize || dequantize === true) return;
    checkOptions("dequantize", dequantize, { blockShape: true });
    const { blockShape } = dequantize;
    this.#blockShape = blockShape;
    if (
      blockShape !== undefined &&
      !(Array.isArray(blockShape) && blockShape.every((n) => Number.isSafeInteger(n) && n > 0))
    ) {
      throw new UsageError("A block shape must be whole numbers above 0, such as 128 and 128.");
    }
  }

  /** The tensor in its new dtype, or `undefined` for a marker that dequantizing removes. */
  apply(name: string, part: Part): Part | undefined {
    const { dtype, dequantize, keep } = this.#options;
    if ((dtype === undefined && !dequantize) || keep?.(name, infoOf(name, part))) return part;
    const stored = originOf(part);
    const { parameters, strays } = this.#grouping;
    const weight = weightOf(part, this.#grouping);
    const chosen = this.#dtypeOf?.(name, part) ?? undefined;
    const single = this.#dtypeOf ? undefined : dtype as Dtype;
    if (weight && dequantize) return this.#decode(weight, part, single ?? chosen ?? "F32");
    if (weight) return chosen === undefined || chosen === part.dtype ? part : this.#castCodes(weight, part, chosen);
    if (dequantize && strays.has(stored)) {
      if (stored.name.endsWith(MODEL_MARKER)) return undefined;
      if (isWeightParameter(stored.name)) {
        throw new Fault(
          "scaled-weight",
          `${quote(name)} belongs to a quantized weight that is not there. Open the whole model.`,
          name,
        );
      }
    }
    if (parameters.has(stored)) return this.#cast(part, chosen);
    // A model that was cast to FP8 as a whole has FP8 biases and norms, which dequantizing must widen too.
    if (dequantize && FACTS[stored.dtype].minifloat && part.dtype === stored.dtype) {
      return this.#cast(part, single ?? chosen ?? "F32");
    }
    return this.#cast(part, chosen ?? (isWideFloat(part.dtype) ? single : undefined));
  }

  /** `values`, which were decoded from a packed weight, in their new dtype. */
  applyToDecoded(name: string, values: Part): Part {
    return this.#cast(
      values,
      this.#dtypeOf ? this.#dtypeOf(name, values) ?? undefined : this.#options.dtype as Dtype | undefined,
    );
  }

  /** Casts a companion, such as a scale, of a weight that stays quantized. Only widening a float is allowed. */
  applyToCompanion(name: string, part: Part, { codes }: Weight<Stored>): Part {
    const to = this.#dtypeOf?.(name, part) ?? part.dtype;
    if (to === part.dtype || this.#options.keep?.(name, infoOf(name, part))) return part;
    checkDtype(to);
    if (isWideFloat(part.dtype) && isWideFloat(to) && FACTS[to].bits > FACTS[part.dtype].bits) {
      return this.#cast(part, to);
    }
    throw refusal(codes, "cast", `its values depend on ${quote(name)}, which ${to} would change. Leave that as it is`);
  }

  #decode(weight: Weight<Stored>, part: Part, to: Dtype): Part {
    const scheme = schemeOf(weight, { ...contextOf(this.#catalog), blockShape: this.#blockShape });
    const reason = typeof scheme === "string" ? scheme : scheme.undecodable;
    if (typeof scheme === "string" || reason) throw refusal(weight.codes, "dequantized", reason!);
    if (!scheme.scale) return partFrom(part, this.#castNode(part, to), { isDecoded: true });
    const { stored, ...blocks } = scheme.scale;
    const overflow = { saturate: this.#options.saturate ?? false, name: weight.codes.name };
    const values = scaledByBlocks<Part>(part, { scales: stored, blocks, region: regionOf(part), overflow });
    return this.#cast(partFrom(part, values, { isDecoded: true }), to);
  }

  /**
   * Casts the codes of a weight without dequantizing. That is allowed only if they have no scale or other companion.
   */
  #castCodes(weight: Weight<Stored>, part: Part, to: Dtype): Part {
    const scheme = schemeOf(weight, contextOf(this.#catalog));
    const [companion] = weight.companions;
    if (companion) {
      const name = quote(companion.tensor.name);
      throw refusal(
        weight.codes,
        "cast",
        `without ${name} beside it, its numbers would be wrong. Ask to dequantize it`,
      );
    }
    if (typeof scheme === "string") throw refusal(weight.codes, "cast", scheme);
    return partFrom(part, this.#castNode(part, to), { isDecoded: true });
  }

  #cast(part: Part, to: Dtype | undefined): Part {
    return to === undefined || to === part.dtype ? part : partFrom(part, this.#castNode(part, to));
  }

  #castNode(part: Part, to: Dtype): Cast<Part> {
    checkDtype(to);
    checkCast(part.dtype, to);
    return castOf(part, to, { saturate: this.#options.saturate ?? false, name: originOf(part).name });
  }
}

function checkModelDtype(dtype: Dtype): void {
  checkDtype(dtype);
  const { kind } = FACTS[dtype];
  if (kind === "float" || kind === "complex") return;
  throw new UsageError(
    `Cannot cast a whole model to ${dtype}: that drops every fraction, so most weights become 0. It is not quantization. ` +
      "Choose a float dtype.",
  );
}
