// The entry for safetensors in the table of formats. The parser itself is in src/format/.
import type { Source } from "../../engine/source.ts";
import { startsAsSafetensors } from "../../format/file_kinds.ts";
import { type Candidate, readHeader } from "../../format/header_reader.ts";
import { EXTENSION, USUAL_NAMES } from "../../format/shard_index.ts";
import type { FileFormat, ModelFormat, PipelineFormat } from "../format.ts";

/** A file, or an index and its shards. */
export const SAFETENSORS: FileFormat = {
  kind: "file",
  name: "safetensors",
  extensions: [EXTENSION],
  usualNames: USUAL_NAMES,
  tier: "safetensors",
  // A header may start with any amount of white space.
  sniff: (head) => startsAsSafetensors(head) || /^[^]{4}\0{4}\s*$/.test(head),
  list: (file, { listing }) => readHeader(file.source as Source & Candidate, listing),
  loaderNeed: () => ({ need: "tensor-data", detail: "safetensors" }),
};

/** A diffusers pipeline. */
export const PIPELINE: PipelineFormat = { kind: "pipeline", indexName: "model_index.json" };

/** For jobs that work on the files themselves, such as signing, and so take no other format. */
export const SAFETENSORS_FORMATS: readonly ModelFormat[] = [SAFETENSORS, PIPELINE];
