// A GGUF model in several files. Each is a whole GGUF file, and the first has the metadata.
import { quote } from "../../format/text.ts";
import { nameWrongFile, SNIFF_BYTES } from "../../format/wrong_file.ts";
import type { Container } from "../container.ts";
import { bytesOf, headOf, startOf } from "../extent.ts";
import { corrupt, LIMITS } from "../faults.ts";
import type { FileSet } from "../file_set.ts";
import { containerOfGguf, GGUF_MAGIC, listGguf } from "./gguf.ts";

const PART_NAME = /-(\d{5})-of-(\d{5})\.gguf$/;

/** If `name` is one part of a split model, the names of all its parts. Otherwise empty. */
export function ggufPartsOf(name: string): string[] {
  const [, , count] = PART_NAME.exec(name) ?? [];
  return Array.from(
    { length: Math.min(Number(count ?? 0), LIMITS.files) },
    (_, i) => ggufPartName(ggufModelOf(name), i, Number(count)),
  );
}

/** The name as one file of the model that the file `name` is, or is a part of. */
export function ggufModelOf(name: string): string {
  return name.replace(PART_NAME, ".gguf");
}

/** The name of one part of the model `name`. `index` counts from 0. */
export function ggufPartName(name: string, index: number, count: number): string {
  const pad = (value: number): string => String(value).padStart(5, "0");
  return name.replace(/\.gguf$/, `-${pad(index + 1)}-of-${pad(count)}.gguf`);
}

/** Throws a `Fault` if a file that was opened alone is one part of several. */
export function checkNotSplit({ gguf }: Container, path: string): void {
  const count = gguf?.get("split.count")?.value ?? 1;
  if (Number(count) > 1 && !PART_NAME.test(path)) {
    throw corrupt(`it is one of ${count} parts, but is not named like NAME-00001-of-00002.gguf`);
  }
}

/** A split model. Naming any of its parts opens all of them. */
export const GGUF_PARTS: FileSet<Container> = {
  kind: "set",
  filesAmong: ([name]) => ggufPartsOf(name),
  read(file) {
    if (headOf(file, GGUF_MAGIC.length) === GGUF_MAGIC) return listGguf(file);
    throw nameWrongFile(bytesOf(startOf(file, SNIFF_BYTES))) ?? corrupt("it does not start as a GGUF file does");
  },
  join(files) {
    const parts = [...files].sort(([a], [b]) => a < b ? -1 : 1);
    const [[, first]] = parts;
    const tensors = parts.flatMap(([, { tensors }]) => tensors);
    parts.forEach(([name, { gguf }], number) => {
      const wanted = { "split.no": number, "split.count": parts.length, "split.tensors.count": tensors.length };
      const odd = Object.entries(wanted).find(([key, value]) =>
        (gguf?.get(key)?.value ?? (parts.length === 1 && value)) !== value
      );
      if (odd) throw corrupt(`${quote(name)} is not of this set: its ${odd[0]} should be ${odd[1]}`);
    });
    return containerOfGguf(tensors, new Map(first.gguf!.entries().filter(([key]) => !key.startsWith("split."))));
  },
};
