import { collectAfter, countDropped } from "../../ffi/garbage.ts";
import { Job } from "../engine/job.ts";
import type { JobOptions } from "../engine/job_options.ts";
import type { Resolved } from "../engine/source.ts";
import { explain, Fault, UsageError } from "../format/errors.ts";
import { formatShape, quote } from "../format/text.ts";
import { Tensor } from "../tensor/tensor.ts";
import { arrange, arrangeDeclared, type LayoutOptions, type Omissions, type Reserve } from "./arrange.ts";
import type { Commit } from "./commit/commit.ts";
import { declareGrowing, isGrowing, type TensorDeclaration } from "./growing.ts";
import type { Inputs, OutputTensor } from "./inputs.ts";
import { type LazyTensor, type Named, ownValuesOf, pairsOf } from "./nested.ts";
import type { Destination } from "./sink.ts";
import { Watch } from "./watch.ts";
import { StreamingWriter, type Writer, type Written } from "./writer.ts";

/** What `save` wrote, and what it left out. */
export interface Saved extends Written, Omissions {}

/** The key of an option: a commit that the files join. The save then ends without publishing them. */
export const JOINED_COMMIT: unique symbol = Symbol("joined commit");
/** The key of an option: a check of the source that runs meanwhile. The output is completed only if it succeeds. */
export const SOURCE_CHECK: unique symbol = Symbol("source check");

/** The options of a save that is one part of writing a whole model. */
export interface Coordinated {
  readonly [JOINED_COMMIT]?: Commit;
  readonly [SOURCE_CHECK]?: Promise<unknown>;
}

/** Starts a writer for tensors whose bytes the caller supplies. */
export function startWriter(
  destination: Destination,
  tensors: Named<TensorDeclaration>,
  options: LayoutOptions,
): Writer {
  try {
    const declared = Array.from(pairsOf(tensors, "The tensors"), ([name, tensor]) => declareGrowing(name, tensor));
    if (destination.ordered && declared.some(isGrowing)) {
      throw new UsageError("A stream gets its header first, so it needs the number of rows. Give that, or use a path.");
    }
    return new StreamingWriter(arrangeDeclared(declared, options), destination);
  } catch (error) {
    const failure = explain("write", error, destination);
    void destination.discard(failure);
    throw failure;
  }
}

/** Streams `inputs` to `destination`. */
export function writeInputs(
  destination: Destination,
  inputs: Inputs,
  options: LayoutOptions & JobOptions & Coordinated & { reserve?: Reserve; snapshot?: boolean },
): Promise<Saved> {
  return writeFiles(destination, () => {
    if (inputs.items.length === 0 && inputs.catalogs.some(({ tensors }) => tensors.size > 0)) {
      throw new Fault("unsupported-job", "there is no tensor to write.");
    }
    return arrange(inputs, options);
  }, options);
}

/** Streams the files that `plan` lays out, in any format, to `destination`. A failure takes them back. */
export async function writeFiles(
  destination: Destination,
  plan: () => ReturnType<typeof arrange>,
  options: JobOptions & Coordinated & { snapshot?: boolean },
): Promise<Saved> {
  try {
    const { layouts, ...omissions } = plan();
    const items = layouts.flatMap(({ tensors }) => tensors);
    const watch = new Watch(items, options);
    const expressions = items.map(({ content }) => content).filter((content): content is Resolved =>
      !("load" in content)
    );
    const totalBytes = items.reduce((sum, item) => sum + item.byteLength, 0);
    const { scans, ordered: waitsForCaller } = destination;
    using job = new Job({ expressions, totalBytes, scans, waitsForCaller }, options);
    const writer = new StreamingWriter(layouts, destination);
    collectAfter(items.length);
    for (const [index, { tensors }] of layouts.entries()) {
      let run: Resolved[] = [];
      for (const item of tensors) {
        if (!("load" in item.content)) {
          run.push(watch.held(item.content));
          continue;
        }
        if (run.length > 0) await writer.writeTensors(index, run, { job, watch });
        run = [];
        await writer.write(item.name, await load(item, item.content));
        job.advance(item.byteLength);
        countDropped(item.byteLength);
      }
      await writer.writeTensors(index, run, { job, watch });
    }
    await options[SOURCE_CHECK];
    options.signal?.throwIfAborted();
    return { ...await writer.close(), ...omissions };
  } catch (error) {
    const failure = explain("write", error, destination);
    await destination.discard(failure);
    throw failure;
  }
}

async function load({ name, dtype, shape }: OutputTensor, lazy: LazyTensor): Promise<Tensor> {
  const data = ownValuesOf(await lazy.load());
  const tensor = data instanceof Tensor ? data : new Tensor(dtype, shape, data);
  if (tensor.dtype === dtype && String(tensor.shape) === String(shape)) return tensor;
  throw new UsageError(
    `The tensor ${quote(name)} was declared as ${dtype} ${formatShape(shape)}, ` +
      `but load() gave ${tensor.dtype} ${formatShape(tensor.shape)}.`,
  );
}
