// A TorchScript module is pickled with all its attributes. Only its source says which are parameters and buffers.
import { bytesOf } from "../extent.ts";
import type { ZipMember } from "../zip/member.ts";

/** The names that `state_dict()` gives for a class, or `undefined` if it is not a module. */
export type StateNames = (className: string) => ReadonlySet<string> | undefined;

/** A traced model's whole graph is in its source, and takes a few megabytes. */
const MAX_SOURCE_BYTES = 2 ** 26;
const DECLARATION = /^class (\S+)\(Module\):\n {2}__parameters__ = \[(.*)\]\n(?: {2}__buffers__ = \[(.*)\])?/gm;

/**
 * Finds `__parameters__` and `__buffers__` in the source files of an archive. The source is searched, and never run.
 */
export function stateNamesIn(members: ReadonlyMap<string, ZipMember>, folder: string): StateNames {
  const files = new Map<ZipMember, Map<string, Set<string>>>();
  return (className) => {
    const steps = className.split(".");
    const name = steps.pop()!;
    const file = members.get(`${folder}code/${steps.join("/")}.py`);
    if (!file || file.byteLength > MAX_SOURCE_BYTES) return undefined;
    if (!files.has(file)) files.set(file, declarationsIn(new TextDecoder().decode(bytesOf(file))));
    return files.get(file)!.get(name);
  };
}

function declarationsIn(source: string): Map<string, Set<string>> {
  const classes = new Map<string, Set<string>>();
  for (const [, name, parameters, buffers] of source.matchAll(DECLARATION)) {
    // Before PyTorch 1.5, buffers were not declared, so they cannot be told from other attributes.
    if (buffers !== undefined) {
      classes.set(
        name,
        new Set((parameters + buffers).split('"').filter((_, i) => i % 2 === 1)),
      );
    }
  }
  return classes;
}
