// From what the readers of checkpoints have found to one model.

import { collectAfter } from "../../ffi/garbage.ts";
import { lastAtMost } from "../engine/ranges.ts";
import type { Resolved, Source } from "../engine/source.ts";
import { explain, Fault } from "../format/errors.ts";
import { type Metadata, toMetadata } from "../format/header_scanner.ts";
import { byteLengthOf, type Description } from "../format/shape.ts";
import { quote } from "../format/text.ts";
import type { Listing } from "../listing/listing.ts";
import { type Stored, storedOf } from "../listing/part.ts";
import { type Bytes, bytesAt, firstLeafOf, forEachLeaf } from "../tensor/expression.ts";
import { type CompositeTensor, expressionOf, type StoredArray } from "./array.ts";
import type { Container, ContainerEntry, LeftOut } from "./container.ts";
import { checkGrowth } from "./faults.ts";
import type { GgufValue } from "./gguf/values.ts";
import { nameTensors, type Naming, type NamingRequest } from "./naming.ts";
import { previewOf } from "./preview.ts";
import { checkMembers, type ZipMember } from "./zip/member.ts";

/** One file of a checkpoint, or all files of a set. The listing's entries are filled in once the tensors have names. */
export interface ListedContainer {
  readonly listing: Listing;
  readonly container: Container;
}

/** What a checkpoint was, and what of it is not in the model. */
export interface ContainerSummary extends Naming {
  /** The values that are not tensors, such as settings and step counts. */
  readonly others: readonly LeftOut[];
  /** Sentences on what else a user should know. */
  readonly notes: readonly string[];
  /** The typed metadata of a GGUF model. */
  readonly gguf?: Readonly<Record<string, GgufValue>>;
}

/** The model that some containers make. */
export interface JoinedCheckpoint {
  readonly tensors: ReadonlyMap<string, Stored>;
  readonly metadata: Metadata;
  readonly summary: ContainerSummary;
  /** Checks the CRCs that cover `tensors`, and yields the bytes of each step. Throws a `TensorfileError`. */
  checkCrcs(tensors: Iterable<Stored>): Iterable<number>;
}

/** How to join them. */
export interface JoinRequest extends NamingRequest {
  /** Whether the tensors are only listed, and never read. */
  readonly isListingOnly?: boolean;
  /** The open files that the containers have no listing of their own for, such as those of their data. */
  readonly otherFiles: readonly Listing[];
}

/** Names the tensors of all `shards` together. Throws a `Fault`. */
export function joinContainers(shards: readonly ListedContainer[], request: JoinRequest): JoinedCheckpoint {
  const containers = shards.map(({ container }) => container);
  const hidden = containers.find(({ hiddenQuantization }) => hiddenQuantization)?.hiddenQuantization;
  if (hidden && request.dequantize) {
    throw new Fault(
      "scaled-weight",
      `${hidden}, so it is quantized in a way that we do not decode. Take the unquantized model.`,
    );
  }
  const files = [...shards.map(({ listing }) => listing), ...request.otherFiles];
  const dataFiles = new Map(
    containers.some(({ dataFiles }) => dataFiles.size > 0) ? files.map((file) => [file.source, file]) : [],
  );
  collectAfter(containers.reduce((sum, { tensors }) => sum + tensors.length, 0));
  const isKept = (entry: ContainerEntry): boolean => !(request.dequantize && entry.isDroppedByDequantizing);
  // The containers stay with the model, and need not hold each tensor a second time.
  const listed = shards.flatMap(({ listing, container }) =>
    container.tensors.splice(0).filter(isKept).map(({ path, group, found }) => ({ path, group, found, listing }))
  );
  // One listing that has every tensor serves as the model's own map.
  const tensors = files.length === 1 ? files[0].entries as Map<string, Stored> : new Map<string, Stored>();
  let totalBytes = 0;
  const naming = nameTensors(listed, request, (name, found, tensor) => {
    if (tensors.has(name)) {
      const detail = `two paths in it give the name ${quote(name)}. Choose one part with the option select.`;
      throw new Fault("duplicate-name", detail, name);
    }
    const expression = expressionFor(found, request);
    const listing = dataFiles.get(firstLeafOf(expression).source) ?? tensor.listing;
    const stored = storedOf(name, expression, listing);
    (listing.entries as Map<string, Stored>).set(name, stored);
    tensors.set(name, stored);
    totalBytes += expression.byteLength;
  });
  const heldBytes = files.reduce((sum, { source }) => sum + source.byteLength, 0);
  if (!request.isListingOnly) checkGrowth("the size of expanded and repeated views", totalBytes, heldBytes);

  const { gguf, metadata = [] } = containers.at(0) ?? {};
  const summary = {
    ...naming,
    skipped: [...naming.skipped, ...containers.flatMap(({ nonStateTensors }) => nonStateTensors)],
    others: containers.flatMap(({ others }) => others),
    notes: [...new Set(containers.flatMap(({ notes }) => notes))],
    ...gguf && { gguf: Object.assign(Object.create(null), Object.fromEntries(gguf)) },
  };
  return { tensors, metadata: toMetadata([...metadata, ["format", "pt"]]), summary, checkCrcs: checker(shards) };
}

function expressionFor(found: StoredArray | CompositeTensor, { isListingOnly }: JoinRequest): Resolved {
  if ("extent" in found) return expressionOf(found);
  return isListingOnly ? unreadOf(found) : found.join();
}

function unreadOf({ dtype, shape }: Description): Resolved {
  return bytesAt(new Uint8Array(), 0, { dtype, shape, byteLength: byteLengthOf(dtype, shape) });
}

/**
 * Checks the members that some tensors start in, each once. An optimizer's state is often most of a checkpoint. Members
 * that must be waited for check themselves.
 */
function checker(shards: readonly ListedContainer[]): JoinedCheckpoint["checkCrcs"] {
  return function* (tensors) {
    const starts = new Map<Source, number[]>();
    const note = ({ source, byteOffset, byteLength }: Bytes<Source>): void => {
      if (!starts.has(source)) starts.set(source, []);
      if (byteLength > 0) starts.get(source)!.push(byteOffset);
    };
    for (const stored of tensors) forEachLeaf((stored.expression ?? stored) as Resolved, note);
    for (const list of starts.values()) list.sort((a, b) => a - b);
    const isDue = ([, member]: readonly [string, ZipMember]): boolean => {
      const list = starts.get(member.source) ?? [];
      return list[lastAtMost(list, member.byteOffset + member.byteLength - 1)] >= member.byteOffset &&
        !previewOf(member.source);
    };
    for (const { listing, container } of shards) {
      try {
        yield* checkMembers(container.members.entries().filter(isDue));
      } catch (error) {
        throw explain("read", error, listing.path);
      }
    }
  };
}
