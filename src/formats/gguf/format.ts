import type { FileFormat } from "../format.ts";
import { GGUF_MAGIC, listGguf } from "./gguf.ts";
import { checkNotSplit, GGUF_PARTS } from "./split.ts";

/** The format of llama.cpp. */
export const GGUF: FileFormat = {
  kind: "file",
  name: "a GGUF model",
  extensions: [".gguf"],
  tier: "gguf",
  hasOwnNames: true,
  split: GGUF_PARTS,
  sniff: (head) => head.startsWith(GGUF_MAGIC),
  list(file, { listing }) {
    const container = listGguf(file);
    checkNotSplit(container, listing.path ?? "");
    return container;
  },
  loaderNeed: () => ({ need: "tensor-data", detail: "GGUF" }),
};
