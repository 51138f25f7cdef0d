// Which of a checkpoint's tensors make up the model, and what they are called.
import { Fault } from "../format/errors.ts";
import type { Known } from "../format/options.ts";
import { quote, quoteSome } from "../format/text.ts";
import type { StoredArray } from "../readers/checkpoint/array.ts";
import type { LeftOut, Listed } from "../readers/checkpoint/walk.ts";

/** Which tensors of a checkpoint to take. */
export interface NamingOptions {
  /** A dotted path, such as `state_dict` or `ema.module`. Only the tensors under it are taken, and it is cut off their names. */
  readonly select?: string;
  /** Leaves out and lists a tensor that cannot be represented, instead of failing. */
  readonly skipUnsupported?: boolean;
}

/** The result of naming. */
export interface Naming {
  /** The path that was cut off the front of every name, if any. */
  readonly prefix: string | undefined;
  /** The containers at the top that `select` could choose between, if there are several and none was chosen. */
  readonly choices: readonly string[];
  /** The tensors that were not selected, or that cannot be represented. */
  readonly skipped: readonly LeftOut[];
}

/** The names of those options. */
export const NAMING_OPTIONS: Known<NamingOptions> = { select: true, skipUnsupported: true };

const WRAPPERS = ["state_dict", "model_state_dict", "model", "module"];

/** Names the tensors, and passes them to `add` in their order. Throws a `Fault`. */
export function nameTensors<T extends Listed>(
  listed: readonly T[],
  options: NamingOptions,
  add: (name: string, found: StoredArray, tensor: T) => void,
): Naming {
  const { select, skipUnsupported } = options, groups = [...new Set(listed.map(({ group }) => group))];
  const prefix = select ?? (groups.length === 1 && WRAPPERS.includes(groups[0]!) ? groups[0] : undefined);
  const choices = groups.filter((group): group is string => Boolean(group));
  const skipped: LeftOut[] = [];
  let selected = 0;
  for (const tensor of listed) {
    const { path, found } = tensor,
      name = prefix === undefined || path === prefix ? path : path.slice(prefix.length + 1);
    if (prefix !== undefined && path !== prefix && !path.startsWith(`${prefix}.`)) {
      skipped.push({ path, what: "not selected" });
      continue;
    }
    selected++;
    if ("code" in found) {
      if (!skipUnsupported) {
        throw new Fault(
          found.code,
          `the tensor ${quote(name)} is ${found.reason}. To leave it out, use --skip-unsupported.`,
          name,
        );
      }
      skipped.push({ path, what: found.reason });
    } else add(name, found, tensor);
  }
  if (select !== undefined && selected === 0) {
    throw new Fault(
      "tensor-not-found",
      `it has no tensor under ${quote(select)}. At its top are ${
        quoteSome(choices.length > 0 ? choices : listed.map(({ path }) => path)) || "none"
      }.`,
    );
  }
  return { prefix, skipped, choices: prefix === undefined && groups.length > 1 ? choices : [] };
}

/** What `DistributedDataParallel` and `torch.compile` have put before every one of `names`. Loaders do not expect it. */
export function wrapperPrefixOf(names: readonly string[]): string {
  let prefix = "";
  for (let step; (step = /^(?:module|_orig_mod)\./.exec(names[0]?.slice(prefix.length) ?? "")?.[0]);) {
    const longer = prefix + step;
    if (!names.every((name) => name.startsWith(longer) && name !== longer)) break;
    prefix = longer;
  }
  return prefix;
}
