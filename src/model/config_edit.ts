import type { Dtype } from "../format/dtype.ts";

/** What a job has made untrue in a model's configuration, and what must be written there instead. */
export interface ConfigEdit {
  /** The dtype that the weights now have. */
  readonly dtype?: Dtype;
  /** Whether some have another. Unless it is told, transformers would then take the dtype of the first. */
  readonly isMixed?: boolean;
  readonly isDequantized?: boolean;
  /** Members to set at the top. Where `text_config` has one of them too, it changes there as well. */
  readonly values?: Readonly<Record<string, unknown>>;
}
