import { sumOf } from "../../format/shape.ts";
import { checkCrcs } from "../../model/checks.ts";
import { contentsOf, type ModelSource } from "../../model/model_source.ts";
import type { SaveOptions, Target } from "../save.ts";
import { type Coordinated, type Saved, SOURCE_CHECK } from "../write.ts";

/** Writes one component. It must pass its options on to a save. */
export type WriteComponent = (target: Target, model: ModelSource, options: SaveOptions & Coordinated) => Promise<Saved>;

/** One model of a pipeline, or a whole model, and where it goes. */
export interface ComponentOutput {
  readonly target: Target;
  readonly component: ModelSource;
  readonly fileName?: string;
}

/** Writes each component in turn, while the checksums of its source are checked. */
export async function writeComponents(
  outputs: readonly ComponentOutput[],
  write: WriteComponent,
  options: SaveOptions & Coordinated,
): Promise<Saved> {
  const sizes = outputs.map(({ component }) =>
    contentsOf(component).parts.values().reduce((sum, part) => sum + part.byteLength, 0)
  );
  const results: Saved[] = [];
  for (const [i, { target, component, fileName }] of outputs.entries()) {
    const before = sumOf(sizes.slice(0, i));
    const onProgress: SaveOptions["onProgress"] = options.onProgress && outputs.length > 1
      ? ({ doneBytes }) => options.onProgress!({ doneBytes: before + doneBytes, totalBytes: sumOf(sizes) })
      : options.onProgress;
    results[i] = await whileCheckingCrcs(
      component,
      options.signal,
      (checked) => write(target, component, { ...options, fileName, onProgress, ...checked }),
    );
  }
  return {
    ...results[0],
    staleKeys: [...new Set(results.flatMap(({ staleKeys }) => staleKeys))],
    unsharedKeys: [...new Set(results.flatMap(({ unsharedKeys }) => unsharedKeys))],
    tensors: sumOf(results.map(({ tensors }) => tensors)),
    byteLength: sumOf(results.map(({ byteLength }) => byteLength)),
  };
}

/** Runs `write` while the checksums of `source` are checked. With the options that it gets, a failure of either ends both. */
export async function whileCheckingCrcs<T>(
  source: ModelSource,
  given: AbortSignal | undefined,
  write: (options: Coordinated & { signal: AbortSignal }) => Promise<T>,
): Promise<T> {
  const stop = new AbortController();
  const signal = AbortSignal.any([stop.signal, given ?? stop.signal]);
  const checking = checkCrcs(source, signal);
  checking.catch((error) => stop.abort(error));
  try {
    return await write({ signal, [SOURCE_CHECK]: checking });
  } catch (error) {
    stop.abort(error);
    throw error;
  } finally {
    await checking.catch(() => {});
  }
}
