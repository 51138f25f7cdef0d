// What training wraps a model or its blocks in. Each wrapper adds a step to the names, and no loader expects it.

/** `torch.compile`, FSDP and activation checkpointing, which may wrap any module. */
const WRAPPER_STEPS = ["_orig_mod", "_fsdp_wrapped_module", "_fpw_module", "_checkpoint_wrapped_module"];
/** `DistributedDataParallel` wraps only a whole model. A `module` later in a name belongs to the model. */
const OUTER_STEPS = ["module", ...WRAPPER_STEPS];

/** What wrappers have added to the names of a model. */
export interface Wrappers {
  /** What every name starts with. */
  readonly prefix: string;
  /** The steps that some names have after that. */
  readonly steps: readonly string[];
  /** A name without any of it. */
  unwrap(name: string): string;
}

/** The wrappers of a model with these `names`. */
export function wrappersOf(names: readonly string[]): Wrappers {
  const prefix = sharedPrefixOf(names);
  const steps = WRAPPER_STEPS.filter((step) => names.some((name) => name.includes(`${step}.`, prefix.length)));
  const pattern = new RegExp(`(?<=^|\\.)(?:${WRAPPER_STEPS.join("|")})\\.(?!$)`, "g");
  const unwrap = (name: string): string =>
    steps.length > 0 ? name.slice(prefix.length).replace(pattern, "") : name.slice(prefix.length);
  return { prefix, steps, unwrap };
}

function sharedPrefixOf(names: readonly string[], prefix = ""): string {
  const isShared = (longer: string): boolean => names.every((name) => name.startsWith(longer) && name !== longer);
  const longer = names.length > 0 ? OUTER_STEPS.map((step) => `${prefix}${step}.`).find(isShared) : undefined;
  return longer === undefined ? prefix : sharedPrefixOf(names, longer);
}
