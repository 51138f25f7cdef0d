// A schema is plain data, so the same one works in TypeScript, where it gives types, and in a JSON file.
import type { Dtype } from "../format/dtype.ts";
import type { Tensor } from "../tensor/tensor.ts";

/** A length: a number, a name, a product such as `"3*width"`, or `null` for any. */
export type Dimension = number | string | null;

/** What any part of a schema may say. */
export interface NodeOptions {
  /** Its step in the tensors' names, if that is not its key. With `null` it adds no step. */
  readonly $name?: string | null;
  /** Whether it may be absent as a whole. */
  readonly $optional?: boolean;
}

/** One tensor. */
export interface TensorSchema extends NodeOptions {
  /** What it may be: by default, anything. */
  readonly dtype?: Dtype | readonly Dtype[];
  /** One length per axis. */
  readonly shape: readonly Dimension[];
  /** The full name of a tensor that it shares its values with. If a file has only one of the two, both get that. */
  readonly tiedTo?: string;
}

/** Layers that are numbered from 0. */
export interface RepeatSchema extends NodeOptions {
  /** How many: a number, or a name for as many as the model has. */
  readonly $repeat: number | string;
  /** One layer. */
  readonly $each: Schema;
}

/** Parts by their steps in the tensors' names. A step that starts with `$` is written with `$$`. */
export interface GroupSchema extends NodeOptions {
  /** A part. */
  readonly [key: string]: Schema | string | boolean | null | undefined;
}

/** The tensors that a model must have, as a tree whose keys join with dots to give their names. */
export type Schema = TensorSchema | RepeatSchema | GroupSchema;

/** The keys of a group that are parts. */
export type PartKey<Key> = Key extends keyof NodeOptions ? never : Key;

/** The dtypes that a tensor's schema allows. */
export type DtypeOf<Node> = Node extends { dtype: infer D extends Dtype } ? D
  : Node extends { dtype: readonly (infer D extends Dtype)[] } ? D
  : Dtype;

/** A shape as a tuple, with the lengths that the schema fixes. */
export type ShapeOf<Shape> = { readonly [Axis in keyof Shape]: Shape[Axis] extends number ? Shape[Axis] : number };

/** The tensors that a schema describes, in its structure. */
export type Weights<Node> =
  | (Node extends { $optional: true } ? undefined : never)
  | (Node extends { shape: readonly unknown[] } ? { readonly shape: ShapeOf<Node["shape"]> } & Tensor<DtypeOf<Node>>
    : Node extends { $each: infer Each } ? readonly Weights<Each>[]
    : { readonly [Key in keyof Node as PartKey<Key>]: Weights<Node[Key]> });

/** The names in a dimension. */
export type FactorsOf<D> = D extends `${infer First}*${infer Rest}` ? FactorsOf<First> | FactorsOf<Rest>
  : D extends `${number}` ? never
  : D extends string ? D
  : never;

/** The names of the dimensions in a schema, leaving out its parts that extend `Skip`. */
export type NamesOf<Node, Skip = never> = Node extends Skip ? never
  : Node extends { shape: readonly (infer D)[] } ? FactorsOf<D>
  : Node extends { $repeat: infer Count; $each: infer Each }
    ? FactorsOf<Count> | (Schema extends Each ? string : NamesOf<Each, Skip>)
  : string extends keyof Node ? string
  : { [Key in keyof Node as PartKey<Key>]: NamesOf<Node[Key], Skip> } extends infer Parts ? Parts[keyof Parts]
  : never;

/** The value of each named dimension. One that only optional parts use may be absent. */
export type Dimensions<Node> =
  & { readonly [Name in NamesOf<Node, { $optional: true }> & string]: number }
  & { readonly [Name in NamesOf<Node> & string]?: number };

/** A model in the structure of a schema. */
export interface Bound<S> {
  /** Its tensors. */
  readonly weights: Weights<S>;
  /** What its shapes say of each named dimension. */
  readonly dimensions: Dimensions<S>;
}

/** One way in which a model differs from a schema. */
export interface SchemaProblem {
  /** `misshapen` covers the dtype too. */
  readonly kind: "missing" | "unexpected" | "misshapen";
  /** The tensor. */
  readonly name: string;
  /** A sentence that says what was expected and what was found. */
  readonly detail: string;
}

/** How strictly to match a schema. */
export interface SchemaOptions {
  /** Dimensions that are known beforehand, as from `config.json`. */
  readonly dimensions?: Readonly<Record<string, number | undefined>>;
  /** Lets the model have tensors that the schema lacks: any, or those that pass a test. */
  readonly allowUnexpected?: boolean | ((name: string) => boolean);
}
