import type { Dtype } from "../format/dtype.ts";

/** The changes that a model's `config.json` needs so that it describes the weights after a job. */
export interface ConfigEdit {
  /** The dtype that the weights now have. */
  readonly dtype?: Dtype;
  /**
   * Whether the floats have several dtypes. The configuration must then state one, or transformers takes the first
   * tensor's.
   */
  readonly isMixed?: boolean;
  readonly isDequantized?: boolean;
  /** Top-level keys to set. A key that `text_config` also has is changed there too. */
  readonly values?: Readonly<Record<string, unknown>>;
}
