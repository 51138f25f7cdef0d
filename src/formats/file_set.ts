import type { Config } from "../architectures/lookup.ts";
import { Fault } from "../format/errors.ts";
import { quoteSome } from "../format/text.ts";
import type { Container } from "./container.ts";
import type { Extent } from "./extent.ts";

/** What joining a checkpoint may need to know that its files do not record. */
export interface JoinHints {
  /** The number of its ranks, if the user has given it. */
  readonly ranks?: number;
  readonly config: Config;
}

/** A format whose tensors are spread over several files of one folder. Its methods throw a `Fault`. */
export interface FileSet<ParsedFile = unknown> {
  readonly kind: "set";
  /** The subfolders in which trainers put it, relative to the folder of a training step. */
  readonly usualFolders?: readonly string[];
  /** The name of a text file that says which subfolder to open, such as DeepSpeed's `latest`. */
  readonly pointerName?: string;
  /** The names of its files among those of a folder. Empty if the folder holds no such checkpoint. */
  filesAmong(names: readonly string[]): string[];
  /** Whether a file holds only tensor data, so that listing the tensors does not need it. */
  isData?(name: string): boolean;
  /** Whether `join` needs the configuration in its folder. */
  readonly needsConfig?: boolean;
  read(file: Extent, name: string): ParsedFile;
  /** Makes one model of what `read` gave, by file name. */
  join(files: ReadonlyMap<string, ParsedFile>, hints: JoinHints): Container;
}

/** The fault for files that a set needs and its folder lacks. */
export function missingFiles(names: readonly string[]): Fault {
  return new Fault("missing-shard", `its folder lacks ${quoteSome(names)}. Copy or download what is missing.`);
}

/**
 * Groups `names` by rank, in order. `pattern` captures the rank's number, and `first` is the lowest one. Without
 * `count`, the highest number found is taken to be the last rank. Throws a `Fault` if ranks are missing or extra.
 */
export function inRankOrder(
  names: readonly string[],
  pattern: RegExp,
  { first = 0, count }: { first?: number; count?: number } = {},
): string[][] {
  const byRank = Map.groupBy(names, (name) => Number(pattern.exec(name)![1]) - first);
  const missing: number[] = [];
  const total = count ?? byRank.keys().reduce((most, rank) => Math.max(most, rank + 1), 0);
  for (let rank = 0; rank < total && missing.length < 8; rank++) if (!byRank.has(rank)) missing.push(rank + first);
  if (missing.length > 0) {
    const detail = `its folder lacks the files of ${first ? "shard" : "rank"} ${missing.join(", ")} of ${total}.`;
    throw new Fault("missing-shard", `${detail} Copy them from the machines that wrote them.`);
  }
  const extra = [...byRank].filter(([rank]) => rank >= total || rank < 0).flatMap(([, some]) => some);
  if (extra.length === 0) return Array.from({ length: total }, (_, rank) => byRank.get(rank)!);
  throw new Fault(
    "corrupt-checkpoint",
    `it was saved by ${total} ranks, but its folder also has ${quoteSome(extra)}. Move away the files of other saves.`,
  );
}
