import type { ByName } from "../format/entries.ts";
import type { Metadata } from "../format/header_scanner.ts";
import type { Stored } from "../listing/part.ts";
import type { QuantizationSettings } from "../quantized/settings.ts";
import type { ConfigEdit } from "./config_edit.ts";
import type { ModelFiles } from "./files.ts";
import { Handouts } from "./handouts.ts";
import type { HomeAmendment } from "./home.ts";

/** The folder that a model was opened by. The other files there are the rest of the model. */
export interface HomeFolder {
  /** A full path or a URL. */
  readonly address: string;
  /** The paths of the model's weight files and index, relative to the folder. */
  readonly ownNames: readonly string[];
  /** For a computed model: the changes to make to the folder's other files when it is saved, in order. */
  readonly amendments: readonly HomeAmendment[];
}

/** A model's configuration, as far as jobs on its tensors depend on it. */
export interface ModelConfig {
  /** What it says of quantization. The first call may read it. */
  readSettings(): QuantizationSettings | undefined;
  /** For a computed model: what must change in the configuration when it is saved. */
  readonly pendingEdit: ConfigEdit;
}

/** The state of a model, which all its selections share. */
export interface Catalog {
  /** What to call the model in messages. */
  readonly label: string;
  /** Its file or its index, if it has one. */
  readonly path: string | undefined;
  readonly tensors: ByName<Stored>;
  readonly metadata: Metadata;
  readonly files: ModelFiles;
  readonly home: HomeFolder | undefined;
  readonly config: ModelConfig;
  /**
   * For a pipeline: its models, by their folders. Its own tensors are theirs, with the folder and `/` before each name.
   */
  readonly components: ReadonlyMap<string, Catalog> | undefined;
  readonly handouts: Handouts;
}

/** What a catalog is made from. A model in memory has no path, home or configuration. */
export interface CatalogState
  extends
    Pick<Catalog, "label" | "tensors" | "metadata" | "files">,
    Partial<Pick<Catalog, "path" | "home" | "components">>,
    Partial<ModelConfig> {}

/** Makes a catalog. It is never copied or changed afterwards. */
export function catalogOf(state: CatalogState): Catalog {
  const { label, path, tensors, metadata, files, home, components } = state;
  const config = { readSettings: state.readSettings ?? (() => undefined), pendingEdit: state.pendingEdit ?? {} };
  return { label, path, tensors, metadata, files, home, config, components, handouts: new Handouts(files) };
}
