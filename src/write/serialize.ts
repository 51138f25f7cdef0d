import { fillSync } from "../engine/job.ts";
import { wholePiece } from "../engine/task.ts";
import { explain, UsageError } from "../format/errors.ts";
import { checkOptions } from "../format/options.ts";
import { quote } from "../format/text.ts";
import { arrange, type LayoutOptions } from "./arrange.ts";
import { inputsOf } from "./inputs.ts";
import type { Savable, TensorLike } from "./nested.ts";

/** Options of {@linkcode serialize}. */
export type SerializeOptions = Pick<LayoutOptions, "metadata">;

/** Makes the bytes of a safetensors file: the same ones as the reference makes of the same tensors. */
export function serialize<Given = never>(
  tensors: Savable<Given, TensorLike>,
  options: SerializeOptions = {},
): Uint8Array<ArrayBuffer> {
  checkOptions("serialize()", options, { metadata: true });
  try {
    const [layout] = arrange(inputsOf(tensors as Savable), { metadata: options.metadata }).layouts;
    const bytes = new Uint8Array(layout.byteLength);
    bytes.set(layout.header);
    let end = 0;
    const pieces = layout.tensors.map(({ name, content, byteLength }) => {
      if ("load" in content) throw new UsageError(`The tensor ${quote(name)} is lazy, which only save() takes.`);
      end += byteLength;
      return wholePiece(content, end - byteLength);
    });
    fillSync(pieces, bytes.subarray(layout.header.length));
    return bytes;
  } catch (error) {
    throw explain("serialize the tensors", error);
  }
}
