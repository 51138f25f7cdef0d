// The table of operations.
import { APPLY } from "./apply.ts";
import { CAST } from "./cast.ts";
import { CONCAT } from "./concat.ts";
import type { Bytes, Codec, Expression, Operation } from "./expression.ts";
import { REINTERPRET } from "./reinterpret.ts";
import { LITERAL, VIEW } from "./view.ts";

/** An operation that has a codec. A slice has none, because `simplify` moves it into its input. */
export type SimplifiedOperation = Exclude<Operation, { kind: "slice" }>;

/** An expression that `simplify` has given, in which there is no slice. */
export type Simplified<Source> = Exclude<Expression<Bytes<Source>>, { kind: "slice" }>;

const CODECS: { readonly [Kind in SimplifiedOperation["kind"]]: Codec<Extract<SimplifiedOperation, { kind: Kind }>> } =
  {
    apply: APPLY,
    literal: LITERAL,
    view: VIEW,
    cast: CAST,
    concat: CONCAT,
    reinterpret: REINTERPRET,
  };

/** What the engine knows of an operation's kind. */
export function codecOf({ kind }: SimplifiedOperation): Codec<SimplifiedOperation> {
  return CODECS[kind];
}
