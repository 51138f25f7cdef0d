import { sumOf } from "../../format/shape.ts";
import { checkCrcs } from "../../model/checks.ts";
import { contentsOf, type ModelSource } from "../../model/model_source.ts";
import type { SaveOptions, Target } from "../save.ts";
import { BEFORE_COMMIT, type Gated, type Saved } from "../write.ts";

/** Writes one component. It must pass its options on to a save. */
export type WriteComponent = (target: Target, model: ModelSource, options: SaveOptions & Gated) => Promise<Saved>;

/** Writes each component's data before any of them appears, while the checksums of their sources are checked. */
export async function writeTogether(
  targets: readonly { readonly target: Target; readonly component: ModelSource; readonly fileName?: string }[],
  write: WriteComponent,
  options: SaveOptions,
): Promise<Saved> {
  const stop = new AbortController();
  const signal = AbortSignal.any([stop.signal, options.signal ?? stop.signal]);
  const sizes = targets.map(({ component }) =>
    contentsOf(component).parts.values().reduce((sum, part) => sum + part.byteLength, 0)
  );
  const results: Saved[] = [];
  const writeFrom = async (i: number): Promise<void> => {
    const { target, component, fileName } = targets[i];
    const checking = checkCrcs(component, signal);
    const before = sumOf(sizes.slice(0, i));
    checking.catch((error) => stop.abort(error));
    try {
      results[i] = await write(target, component, {
        ...options,
        fileName,
        signal,
        onProgress: options.onProgress && targets.length > 1
          ? ({ doneBytes }) => options.onProgress!({ doneBytes: before + doneBytes, totalBytes: sumOf(sizes) })
          : options.onProgress,
        [BEFORE_COMMIT]: () => checking.then(() => i + 1 < targets.length ? writeFrom(i + 1) : undefined),
      });
    } catch (error) {
      stop.abort(error);
      throw error;
    } finally {
      await checking.catch(() => {});
    }
  };
  await writeFrom(0);
  const all = <Key extends "files" | "removed" | "staleKeys" | "unsharedKeys">(
    key: Key,
  ): string[] => [...new Set(results.flatMap((result) => result[key]))];
  return {
    ...results[0],
    files: all("files"),
    removed: all("removed"),
    staleKeys: all("staleKeys"),
    unsharedKeys: all("unsharedKeys"),
    tensors: sumOf(results.map(({ tensors }) => tensors)),
    byteLength: sumOf(results.map(({ byteLength }) => byteLength)),
  };
}
