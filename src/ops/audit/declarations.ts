// What a delivery says of itself. None of it is verified.
import { basename } from "node:path";
import type { Examined } from "./examine.ts";

/** Something that a file declares. */
export interface Declaration {
  /** The file. */
  readonly path: string;
  /** The metadata key or the kind of file that declares it. */
  readonly source: string;
  /** What it says. */
  readonly value: string;
}

function fromMetadata(path: string, { model }: Examined, wanted: (key: string) => boolean): Declaration[] {
  return Object.entries(model?.metadata ?? {}).filter(([key]) => wanted(key)).map(([source, value]) => ({
    path,
    source,
    value,
  }));
}

/** The licences that a file declares or is. */
export function licencesOf(path: string, examined: Examined): Declaration[] {
  const name = basename(path), { text = "" } = examined;
  if (/^(licen[cs]e|copying)/i.test(name)) {
    return [{ path, source: "file", value: text.trimStart().split(/\r?\n/, 1)[0] }];
  }
  if (!/^readme\.md$/i.test(name)) {
    return fromMetadata(path, examined, (key) => /^(modelspec\.)?licen[cs]e$/i.test(key));
  }
  // A model card opens with YAML, where the value is a scalar or a list.
  const front = /^\s*---\r?\n([^]*?)\n---/.exec(text)?.[1] ?? "";
  return Array.from(front.matchAll(/^(license(?:_name|_link)?):(.*(?:\r?\n *- .*)*)/gm), ([, key, value]) => ({
    path,
    source: `model card ${key}`,
    value: value.split(/\r?\n *- /).map((item) => item.replace(/\s#.*|["'[\]]/g, "").trim()).filter(Boolean).join(", "),
  })).filter(({ value }) => value !== "");
}
