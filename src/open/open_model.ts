// Opening a model of any format, wherever it is. A page and a runtime differ only in whether there is a disk.
import { JOB_OPTIONS, type JobOptions } from "../engine/job_options.ts";
import type { Awaitable } from "../engine/steps.ts";
import { lastStepOf } from "../format/file_kinds.ts";
import { checkOptions, type Known } from "../format/options.ts";
import { modelOfShard } from "../format/shard_index.ts";
import { quote, quoteSome } from "../format/text.ts";
import { NAMING_OPTIONS, type NamingOptions } from "../formats/naming.ts";
import { FORMATS } from "../formats/table.ts";
import type { Blobs } from "../io/web/blob_place.ts";
import { SITE_OPTIONS, type SiteOptions } from "../io/web/site.ts";
import type { Catalog } from "../model/catalog.ts";
import { checkCrcs } from "../model/checks.ts";
import { blobAt, openBlobs } from "./blob.ts";
import type { OpenRequest } from "./read_files.ts";
import { AnyModel, checkSelectApplies, type OpenedModel, withNotes } from "./summary.ts";

/** Options of {@linkcode openModel}. */
export interface OpenModelOptions extends NamingOptions, SiteOptions, JobOptions {
  /** In a folder, takes the weights of this variant, such as `fp16` for `model.fp16.safetensors`. */
  readonly variant?: string;
  /** With `false`, `get` reads each tensor of a file on a disk instead of mapping the file. */
  readonly mmap?: boolean;
}

/** A path, a URL, a blob, or the files of a folder. */
export type ModelInput = string | URL | Blobs;

/** What a job may add to those options. */
export interface InputRequest extends OpenModelOptions, Partial<OpenRequest> {
  /** From the web, fetches only what lists the tensors. Unless they are safetensors, they then cannot be read. */
  readonly isListingOnly?: boolean;
}

/** Opens a path or a URL. */
export type AddressOpener = (address: string | URL, request: InputRequest & OpenRequest) => Awaitable<OpenedModel>;

const OPEN_MODEL_OPTIONS: Known<OpenModelOptions> = {
  ...NAMING_OPTIONS,
  ...SITE_OPTIONS,
  ...JOB_OPTIONS,
  variant: true,
  mmap: true,
};

/** The inside of `openModel`. */
export async function openModelWith(
  openAddress: AddressOpener,
  input: ModelInput,
  options: OpenModelOptions,
): Promise<AnyModel> {
  checkOptions("openModel()", options, OPEN_MODEL_OPTIONS);
  const given = await blobAt(input) ?? input;
  const request = { ...options, formats: FORMATS };
  const isAddress = typeof given === "string" || given instanceof URL;
  const opened = await (isAddress ? openAddress(given, request) : openBlobs(given, request));
  const model = new AnyModel(withNotes(opened, notesOnShards(opened.catalog)));
  try {
    options.signal?.throwIfAborted();
    checkSelectApplies(options.select, [model]);
    await checkCrcs(model, options.signal);
    return model;
  } catch (error) {
    model.close();
    throw error;
  }
}

/** Those of `request` that are options of a site. */
export function siteOptionsOf(request: InputRequest): SiteOptions {
  return Object.fromEntries(Object.entries(request).filter(([key]) => key in SITE_OPTIONS));
}

function notesOnShards({ path = "", files: { listings }, metadata, components }: Catalog): string[] {
  if (components) return [];
  const name = lastStepOf(path);
  if (listings.length === 1 && modelOfShard(name) && !/-of-0*1\b/.test(name)) {
    return [`${quote(name)} is only one shard of a model.`];
  }
  const keys = new Set(listings.flatMap((listing) => Object.keys(listing.metadata)));
  const disputed = [...keys].filter((key) => !(key in metadata));
  return disputed.length > 0 ? [`The metadata leaves out ${quoteSome(disputed)}, in which the shards differ.`] : [];
}
