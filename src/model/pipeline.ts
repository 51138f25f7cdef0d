// A diffusers pipeline as one model: the tensors of all its components, each with its folder before its name.

import { UsageError } from "../format/errors.ts";
import { toMetadata } from "../format/header_scanner.ts";
import { quote } from "../format/text.ts";
import { originOf, type Part, rebindPart, type Stored } from "../listing/part.ts";
import { unreadableSettings } from "../quantized/settings.ts";
import { type Catalog, catalogOf, type HomeFolder } from "./catalog.ts";
import { joinedFiles } from "./files.ts";
import { contentsOf, ModelSource } from "./model_source.ts";
import { contextOf, groupingOf } from "./weights.ts";

/** Joins the catalogs of a pipeline's components into one. `path` is the pipeline's folder. */
export function pipelineOf(
  path: string,
  components: ReadonlyMap<string, Catalog>,
  home: HomeFolder | undefined,
): Catalog {
  const tensors = new Map<string, Stored>();
  const all = [...components];
  for (const [folder, catalog] of all) {
    for (const stored of catalog.tensors.values()) {
      const name = `${folder}/${stored.name}`;
      tensors.set(name, { ...stored, name });
    }
  }
  return catalogOf({
    label: quote(path),
    path,
    components,
    tensors,
    files: joinedFiles(all.map(([, { files }]) => files)),
    home,
    metadata: toMetadata(
      all.flatMap(([folder, { metadata }]) =>
        Object.entries(metadata).map(([key, value]) => [`${folder}/${key}`, value] as const)
      ),
    ),
    readSettings() {
      const quantized = [...components.values()].filter((catalog) => groupingOf(catalog).weights.size > 0);
      const [first, ...rest] = quantized.map((catalog) => contextOf(catalog).settings);
      return rest.every((other) => other?.text === first?.text)
        ? first
        : unreadableSettings("the components are quantized in different ways, so take one at a time");
    },
  });
}

/**
 * Splits a selection from a pipeline into one for each component, by folder. Any other model is one component, `""`.
 */
export function componentsOf(source: ModelSource): Map<string, ModelSource> {
  const { catalog: { components }, parts } = contentsOf(source);
  if (!components) return new Map([["", source]]);
  const shares = new Map(Array.from(components.keys(), (folder) => [folder, new Map<string, Part>()]));
  for (const [name, part] of parts) {
    const [folder] = originOf(part).name.split("/", 1);
    const { tensors } = components.get(folder)!;
    const start = folder.length + 1;
    if (!name.startsWith(`${folder}/`)) {
      throw new UsageError(`${quote(name)} must go on starting with ${quote(`${folder}/`)}.`);
    }
    shares.get(folder)!.set(name.slice(start), rebindPart(part, ({ name }) => tensors.get(name.slice(start))!, true));
  }
  return new Map(
    shares.entries().filter(([, { size }]) => size > 0).map((
      [folder, share],
    ) => [folder, new ModelSource(components.get(folder)!, share)]),
  );
}
