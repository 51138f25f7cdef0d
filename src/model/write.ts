import { explain } from "../format/errors.ts";
import type { Metadata } from "../format/header_scanner.ts";
import { checkWritable, type Declared, type Layout, planLayout } from "../format/header_writer.ts";
import type { Description } from "../format/shape.ts";
import { groupIntoShards, parseSize } from "../format/shard_index.ts";
import { formatShape, quote } from "../format/text.ts";
import { Tensor } from "../tensor/tensor.ts";
import { Execution, type JobOptions, workBytes } from "./execution.ts";
import type { Host } from "./host.ts";
import type { SerializeOptions } from "./in_memory.ts";
import {
  declare,
  type Inputs,
  type Item,
  type LazyTensor,
  metadataOf,
  type Named,
  pairsOf,
  staleKeys,
  without,
} from "./inputs.ts";
import type { Supply } from "./plan.ts";
import type { Destination } from "./sink.ts";
import { StreamingWriter, type Writer, type Written } from "./writer.ts";

/** How to lay a model out. */
export interface LayoutOptions extends SerializeOptions {
  /**
   * The most tensor bytes in one file: a number, or a size such as `"5GB"` or `"512MiB"`. A larger tensor gets a file
   * of its own. The result replaces the whole of an earlier model of that name, sharded or not.
   */
  readonly maxShardSize?: number | string;
}

/** What `save` wrote. */
export interface Saved extends Written {
  /** The metadata keys that were left out because they held a hash of the source's data. */
  readonly staleKeys: readonly string[];
}

function layOut<T extends Declared>(
  tensors: readonly T[],
  metadata: Metadata,
  { maxShardSize }: LayoutOptions,
): Layout<T>[] {
  checkWritable(tensors, metadata);
  const shards = maxShardSize === undefined ? [tensors] : groupIntoShards(tensors, parseSize(maxShardSize));
  return shards.map((shard) => planLayout(shard, metadata));
}

/** Starts a writer for tensors whose bytes the caller supplies. */
export function startWriter(destination: Destination, tensors: Named<Description>, options: LayoutOptions): Writer {
  try {
    const declared = Array.from(pairsOf(tensors), ([name, description]) => declare(name, description));
    return new StreamingWriter(layOut(declared, metadataOf(options.metadata), options), destination);
  } catch (error) {
    const failure = explain(`write ${destination.label}`, error);
    void destination.discard(failure);
    throw failure;
  }
}

/** Streams `inputs` to `destination`. */
export async function writeInputs(
  destination: Destination,
  inputs: Inputs,
  options: LayoutOptions & JobOptions & { host: Host },
): Promise<Saved> {
  try {
    const { items } = inputs, metadata = metadataOf(options.metadata, inputs.metadata);
    const stale = staleKeys(inputs, metadata, () => layOut(items, metadata, options));
    const layouts = layOut(items, without(metadata, stale), options);
    const supplies = items.flatMap(({ content }) => "load" in content ? [] : content);
    const totalBytes = items.reduce((sum, item) => sum + item.byteLength, 0);
    using execution = new Execution(options.host, { totalBytes, workBytes: workBytes(supplies) }, options);
    const writer = new StreamingWriter(layouts, destination);
    for (const { tensors } of layouts) {
      let run: [string, Supply][] = [];
      for (const item of tensors) {
        if (!("load" in item.content)) {
          run.push([item.name, item.content]);
          continue;
        }
        if (run.length > 0) await writer.pour(run, execution);
        run = [];
        await writer.write(item.name, await load(item, item.content));
        execution.advance(item.byteLength);
      }
      await writer.pour(run, execution);
    }
    options.signal?.throwIfAborted();
    return { ...await writer.close(), staleKeys: stale };
  } catch (error) {
    const failure = explain(`write ${destination.label}`, error);
    await destination.discard(failure);
    throw failure;
  }
}

async function load({ name, dtype, shape }: Item, lazy: LazyTensor): Promise<Tensor> {
  const data = await lazy.load();
  const tensor = data instanceof Tensor ? data : new Tensor(dtype, shape, data);
  if (tensor.dtype === dtype && String(tensor.shape) === String(shape)) return tensor;
  throw new TypeError(
    `The tensor ${quote(name)} was declared as ${dtype} ${formatShape(shape)}, ` +
      `but load() gave ${tensor.dtype} ${formatShape(tensor.shape)}.`,
  );
}
