// The form of the table of model types. A name in it is a template: the name of a tensor after transformers has loaded
// it, with `#` for each number and without the last `.weight`.

/** The lists of a row that say what each matrix is. */
export const LAYER_KINDS = [
  /** A linear layer in a numbered block. */
  "linear",
  /** A linear layer that chooses or weighs experts. */
  "router",
  /** A linear layer in a block of a vision or audio tower. */
  "tower",
  /** A linear layer outside the numbered blocks, such as the model's own head. */
  "outer",
  /** A linear layer in a block that shares its weight with another. */
  "tied",
  /** A linear layer that only another class of the type has, such as a classifier. */
  "head",
  /** One projection of all experts of a block, as a tensor of three axes. */
  "experts",
  "embedding",
  /** A layer that holds its weight as inputs by outputs, as GPT-2's do. */
  "transposed",
  "other",
] as const;

/** What a matrix is to the loader. */
export type LayerKind = typeof LAYER_KINDS[number];

/** One rule by which transformers changes names as it loads. */
export interface Rename {
  /** A regular expression, whose first match is replaced. */
  readonly from: string;
  /** The replacement, in which `\1` is the first group. A tensor that is split has one for each part. */
  readonly to: readonly string[];
  /** The path of the inner model that it is for. */
  readonly scope?: string;
  /** How it also changes values. One such rule at most applies to a name, after all others. */
  readonly conversion?: Conversion;
  /** For tensors that are joined: a regular expression for each, in their order. */
  readonly order?: readonly string[];
}

/**
 * `split` cuts a tensor into equal parts, and `join` puts several together, along the outputs. `joinStacks` does that to
 * stacks of experts. `stack` makes such a stack, from single experts or from one that may be transposed.
 */
export type Conversion = "split" | "join" | "joinStacks" | "stack" | "other";

/** How one class of a model type differs from the others. Its names are templates, without its `prefix`. */
export interface ClassRow {
  /** The first step of the names of the bare model inside it. It is empty if there is no such step. */
  readonly prefix: string;
  /** Its modules that some other class of the type lacks, such as its head. */
  readonly modules: readonly string[];
  /** The layers that have an output for each label, with the number of their further outputs. */
  readonly labels?: Readonly<Record<string, number>>;
}

/** An inner model whose type the configuration chooses, such as the language model of LLaVA. */
export interface InnerModel {
  /** The type that was tried. */
  readonly type: string;
  readonly path: string;
  readonly hasHead: boolean;
  readonly isTower: boolean;
}

/** Each key lists schemes that loaded in a trial, separated by spaces. Its value lists the layers that failed with them. */
export type LoadTrials = Readonly<Record<string, readonly string[]>>;

/** For the last step of each stack's name: the projections of an expert that it holds, joined along the output axis. */
export type Stacks = Readonly<Record<string, readonly string[]>>;

/** What is known of one model type. */
export interface ModelTypeRow extends Readonly<Record<LayerKind, readonly string[]>> {
  /** The class that was tried. The names are its own. */
  readonly modelClass: string;
  /** What the names of the type's classes all start with. */
  readonly classStem: string;
  /** By the rest of their names. */
  readonly classes: Readonly<Record<string, ClassRow>>;
  /** The first step of the names, which the bare model lacks. */
  readonly prefix: string;
  readonly renames: readonly Rename[];
  /** By their keys in the configuration. */
  readonly parts: Readonly<Record<string, InnerModel>>;
  /** The tensors that `tie_word_embeddings` makes copies, each with its source. These are full names. */
  readonly ties: Readonly<Record<string, string>>;
  readonly isTiedByDefault: boolean;
  /**
   * How transformers takes quantized experts. `joined`: it reads them one by one, and stacks them. `apart`: a quantized
   * model has a module for each, and a plain one has stacks. `stacked`: it reads only stacks, which cannot be quantized.
   */
  readonly expertLayout: "joined" | "apart" | "stacked";
  readonly stacks: Stacks;
  /** Whether the loaded stacks hold each expert as inputs by outputs. */
  readonly isStackTransposed: boolean;
  /** Whether their module says so, by `is_transposed`. PEFT takes its word, and does not look at the shapes. */
  readonly declaresTransposedStacks: boolean;
  /** The last steps of the stacks' names, in the order in which their module defines them. */
  readonly stackOrder: readonly string[];
  /** Regular expressions for the tensors that stay F32 in a model of 16 bits. */
  readonly f32: readonly string[];
  /** Those for the tensors that stay F32 in F16, but not in BF16. */
  readonly f32InF16: readonly string[];
  /** Whether the trials in transformers compared outputs too, and not only weights. */
  readonly wasRun: boolean;
  readonly transformers: LoadTrials;
  /**
   * The schemes under which a weight that transformers joins or splits must be quantized. It decodes such a weight on the
   * way, whatever `ignore` says, and one that it cannot decode comes out random.
   */
  readonly strictSchemes: readonly string[];
  /** `null` if vLLM has no class for it, or did not load it unquantized. */
  readonly vllm: LoadTrials | null;
}

/** A row as the table has it: what differs from the row that it names, or else from `EMPTY_ROW`. */
export type RowDifference = Partial<ModelTypeRow> & { readonly like?: string };

/** The row of a type of which nothing is known. */
export const EMPTY_ROW: ModelTypeRow = {
  ...Object.fromEntries(LAYER_KINDS.map((kind) => [kind, []])) as unknown as Record<LayerKind, string[]>,
  modelClass: "",
  classStem: "",
  classes: {},
  prefix: "model",
  renames: [],
  parts: {},
  ties: {},
  isTiedByDefault: false,
  expertLayout: "stacked",
  stacks: {},
  isStackTransposed: false,
  declaresTransposedStacks: false,
  stackOrder: [],
  f32: [],
  f32InF16: [],
  wasRun: true,
  transformers: {},
  strictSchemes: [],
  vllm: null,
};

/** The whole row of `type`, if the table has one. */
export function rowIn(table: Readonly<Record<string, RowDifference>>, type: string): ModelTypeRow | undefined {
  if (!Object.hasOwn(table, type)) return undefined;
  const { like, ...own } = table[type];
  return { ...like === undefined ? EMPTY_ROW : rowIn(table, like)!, ...own };
}

/** The layers that were not seen to load with `scheme`, or `undefined` if none was. */
export function exceptionsIn(trials: LoadTrials | null, scheme: string): readonly string[] | undefined {
  return Object.entries(trials ?? {}).find(([schemes]) => schemes.split(" ").includes(scheme))?.[1];
}

/** The name of the layer that has the tensor `name`, or that name itself if it is no layer's weight. */
export function layerOf(name: string): string {
  return name.replace(/\.weight$/, "");
}

/** The template that stands for a tensor or a layer. */
export function templateOf(name: string): string {
  return layerOf(name).replace(/(?<=^|\.)\d+(?=\.|$)/g, "#");
}

/** The module that holds a layer. */
export function parentOf(layer: string): string {
  return layer.slice(0, layer.lastIndexOf("."));
}
