// PyTorch's distributed checkpoints. A pickle lists the chunks of each tensor, and each chunk is a whole `torch.save`
// archive inside one rank's file.
import { Fault } from "../../format/errors.ts";
import { formatShape, quote } from "../../format/text.ts";
import { type CheckpointTensor, expressionOf, toSize, toSizes, unsupportedDtype } from "../array.ts";
import { type Container, emptyContainer } from "../container.ts";
import { Cursor, type Extent, partOf, prefetch } from "../extent.ts";
import { corrupt, LIMITS, overLimit } from "../faults.ts";
import { type FileSet, inRankOrder, missingFiles } from "../file_set.ts";
import { readTorch } from "../pytorch/archive.ts";
import { PickleUsage, readPickle } from "../pytorch/pickle.ts";
import { findTensor } from "../pytorch/torch_tensor.ts";
import { TORCH_TYPES } from "../pytorch/torch_types.ts";
import { attribute, lookUp, nameOf, pairsIn, PickleCall, type PickleValue, textOf } from "../pytorch/values.ts";
import { endsOf } from "../zip/zip.ts";
import { assemble, type Fragment, partsMismatch } from "./assemble.ts";

const DATA_NAME = /\.distcp$/;
const METADATA_NAME = ".metadata";
/** A save without collectives leaves one table of contents for each rank. */
const RANK_METADATA = /^__(\d+)\.metadata$/;

/** Where one chunk is stored. */
interface ChunkLocation {
  readonly file: string;
  readonly start: number;
  readonly length: number;
  readonly isTransformed: boolean;
}

interface TableEntry {
  readonly typeName: string;
  readonly shape: readonly number[];
  readonly group: string | undefined;
  /** Its chunks, keyed by their offsets joined with commas. */
  readonly chunks: Map<string, { offsets: number[]; sizes: number[]; location: ChunkLocation | undefined }>;
}

type DcpFile = { readonly data: Extent } | { readonly root: PickleValue };

/** DCP as `FileSystemWriter` saves it: `.metadata`, and `.distcp` files. */
export const DCP: FileSet<DcpFile> = {
  kind: "set",
  // Where the Trainer of transformers puts it.
  usualFolders: ["pytorch_model_fsdp_0"],
  filesAmong(names) {
    const data = names.filter((name) => DATA_NAME.test(name));
    const tables = names.filter((name) => RANK_METADATA.test(name));
    return data.length === 0 ? [] : [...tables.length > 0 ? tables : [METADATA_NAME], ...data];
  },
  isData: (name) => DATA_NAME.test(name),
  read: (file, name) =>
    DATA_NAME.test(name) ? { data: file } : { root: readPickle(new Cursor(file), new PickleUsage()).root },
  join(files) {
    const container = emptyContainer("dcp");
    const tensors = new Map<string, TableEntry>();
    const others = new Set<string>();
    inRankOrder([...files.keys()].filter((name) => RANK_METADATA.test(name)), RANK_METADATA);
    for (const file of files.values()) if ("root" in file) readTable(file.root, tensors, others);
    prefetchChunks(tensors.values(), files);
    for (const [path, listed] of tensors) {
      container.tensors.push({ path, group: listed.group, found: tensorOf(path, listed, { files, container }) });
    }
    for (const path of others) container.others.push({ path, what: "a pickled value" });
    return container;
  },
};

function readTable(root: PickleValue, tensors: Map<string, TableEntry>, others: Set<string>): void {
  if (
    !(root instanceof PickleCall) || !root.name.endsWith(".metadata.Metadata") ||
    !attribute(root, "state_dict_metadata")
  ) {
    throw corrupt("its .metadata is not the table of contents of a distributed checkpoint");
  }
  const locations = locationsIn(root);
  let count = 0;
  for (const [key, entry] of pairsIn(attribute(root, "state_dict_metadata"))) {
    const name = textOf(key);
    const chunks = attribute(entry, "chunks");
    if (name === undefined) throw corrupt("a name in its .metadata is not a text");
    if (!Array.isArray(chunks)) {
      others.add(name);
      continue;
    }
    // Many entries can share one long list of chunks, so the size of the pickle does not bound this.
    count += chunks.length;
    if (count > LIMITS.fragments) throw overLimit("parts of tensors", LIMITS.fragments);
    const properties = attribute(entry, "properties");
    const steps = lookUp(attribute(root, "planner_data"), name);
    const state = properties instanceof PickleCall ? properties.state : null;
    const listed = tensors.get(name) ?? {
      typeName: nameOf(Array.isArray(state) ? state[0] : lookUp(state, "dtype")) ?? "",
      shape: toSizes(attribute(entry, "size")),
      // Keys may contain dots themselves, so only the planner's record of the path shows whether the tensor was nested.
      group: Array.isArray(steps) && steps.length > 1 ? textOf(steps[0]) : undefined,
      chunks: new Map(),
    };
    tensors.set(name, listed);
    for (const chunk of chunks) {
      const offsets = toSizes(attribute(chunk, "offsets"));
      const sizes = toSizes(attribute(chunk, "sizes"));
      const location = locations.get(`${offsets} ${name}`);
      if (!sizes.includes(0) && !listed.chunks.get(`${offsets}`)?.location) {
        listed.chunks.set(`${offsets}`, { offsets, sizes, location });
      }
    }
  }
}

/** Where the chunks are stored, by their offsets and their tensor's name. */
function locationsIn(metadata: PickleCall): Map<string, ChunkLocation> {
  const locations = new Map<string, ChunkLocation>();
  for (const [index, info] of pairsIn(attribute(metadata, "storage_data"))) {
    const offsets = attribute(index, "offset");
    const transforms = attribute(info, "transform_descriptors");
    locations.set(`${offsets ? toSizes(offsets) : ""} ${textOf(attribute(index, "fqn"))}`, {
      file: textOf(attribute(info, "relative_path")) ?? "",
      start: toSize(attribute(info, "offset")),
      length: toSize(attribute(info, "length")),
      isTransformed: Array.isArray(transforms) && transforms.length > 0,
    });
  }
  return locations;
}

/** Each chunk is a zip archive, so listing it reads both of its ends. For remote files, fetches all those at once. */
function prefetchChunks(tensors: Iterable<TableEntry>, files: ReadonlyMap<string, DcpFile>): void {
  const locations = Array.from(tensors, ({ chunks }) => [...chunks.values()].flatMap(({ location }) => location ?? []));
  for (const [name, some] of Map.groupBy(locations.flat(), ({ file }) => file)) {
    const file = files.get(name);
    if (!file || !("data" in file)) continue;
    prefetch(file.data, () => some.flatMap(({ start, length }) => endsOf(partOf(file.data, start, length))));
  }
}

interface ChunkContext {
  readonly files: ReadonlyMap<string, DcpFile>;
  readonly container: Container;
}

function tensorOf(name: string, { typeName, shape, chunks }: TableEntry, opened: ChunkContext): CheckpointTensor {
  const type = TORCH_TYPES.get(typeName);
  const dtype = type?.dtype;
  if (!dtype) return unsupportedDtype(type?.name ?? quote(typeName));
  if (dtype === "F4") return { code: "unsupported-checkpoint", reason: "of packed F4 pairs, which are not joined" };
  const fragmentOf = (
    { offsets, sizes, location }: { offsets: number[]; sizes: number[]; location?: ChunkLocation },
  ) => {
    if (!location) throw partsMismatch({ name }, `has a part at ${formatShape(offsets)} that is stored nowhere`);
    const expression = readChunk(name, location, opened);
    const { file } = location;
    if (String(expression.shape) === String(sizes)) return { offsets, expression, file };
    throw partsMismatch({ name }, `should have a part of ${formatShape(sizes)} in ${quote(file)}, which holds another`);
  };
  return { dtype, shape, join: () => assemble({ name, dtype, shape }, Array.from(chunks.values(), fragmentOf)) };
}

function readChunk(name: string, location: ChunkLocation, { files, container }: ChunkContext): Fragment["expression"] {
  const file = files.get(location.file);
  if (!file || !("data" in file)) throw missingFiles([location.file]);
  if (location.isTransformed) {
    throw new Fault("unsupported-checkpoint", "its chunks are compressed. Save it again without an extension.", name);
  }
  try {
    const { context, members } = readTorch(partOf(file.data, location.start, location.length));
    const found = findTensor(context.document.root, context);
    if (!found || !("extent" in found)) throw corrupt("it is not a plain tensor");
    for (const [member, stored] of members) {
      if (member.includes("/data/")) container.members.set(`${location.file}:${location.start}`, stored);
    }
    return expressionOf(found);
  } catch (error) {
    if (!(error instanceof Fault)) throw error;
    throw new Fault(error.code, `in ${quote(location.file)}, at a part of ${quote(name)}: ${error.message}`, name);
  }
}
