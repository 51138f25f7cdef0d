// A page that looks into a model without a server. `deno task viewer` makes one HTML file of it.
import type { ModelSource, TensorInfo } from "../../src/core.ts";
import { openBlob, openRemote } from "../../src/remote.ts";
import { byId, element, size } from "./dom.ts";
import { histogramOf } from "./histogram.ts";
import { treeOf } from "./tree.ts";

const MAX_SHOWN_CHARACTERS = 10_000;
let current = new AbortController();

/** Puts what `work` makes into `place`, unless the visitor has asked for something else by then. */
async function show(place: HTMLElement, work: (signal: AbortSignal) => Promise<Node[]>): Promise<void> {
  current.abort();
  const { signal } = current = new AbortController();
  place.replaceChildren("Reading…");
  const nodes = await work(signal).catch((error) => [element("span", "failed", error.message)]);
  if (!signal.aborted) place.replaceChildren(...nodes);
}

function showModel(opening: (signal: AbortSignal) => Promise<ModelSource>): void {
  byId("model").hidden = true;
  show(byId("status"), async (signal) => {
    const model = await opening(signal), tensors = Array.from(model.keys(), (name) => model.info(name));
    signal.throwIfAborted();
    const choose = (tensor: TensorInfo): void => {
      byId("chosen").replaceChildren(element("span", "", tensor.name));
      show(byId("histogram"), (signal) => histogramOf(model, tensor, signal));
    };
    const rows = Object.entries(model.metadata).slice(0, 1000).flatMap(([key, value]) => [
      element("dt", "", key),
      element("dd", "", value.length > MAX_SHOWN_CHARACTERS ? `${value.slice(0, MAX_SHOWN_CHARACTERS)}…` : value),
    ]);
    byId("tree").replaceChildren(treeOf(tensors, choose));
    byId("metadata").replaceChildren(...rows.length > 0 ? rows : ["None."]);
    byId("chosen").replaceChildren("Values");
    byId("histogram").replaceChildren("Choose a tensor.");
    byId("model").hidden = false;
    const byteLength = tensors.reduce((sum, tensor) => sum + tensor.byteLength, 0);
    const parameters = tensors.reduce((sum, { shape }) => sum + shape.reduce((a, b) => a * b, 1), 0);
    return [
      element("b", "", `${tensors.length} tensors, ${parameters.toLocaleString("en")} parameters, ${size(byteLength)}`),
    ];
  });
}

function showFiles(list: FileList | null | undefined): void {
  const files = Array.from(list ?? []), weights = files.filter(({ name }) => name.endsWith(".safetensors"));
  if (files.length > 0) showModel(() => openBlob(weights.length > 0 ? weights : files));
}

byId("address").onsubmit = (event) => {
  event.preventDefault();
  showModel((signal) => openRemote(byId<HTMLInputElement>("url").value.trim(), { signal, retries: 2 }));
};
byId("files").onchange = () => showFiles(byId<HTMLInputElement>("files").files);
document.ondragover = (event) => event.preventDefault();
document.ondrop = (event) => {
  event.preventDefault();
  showFiles(event.dataTransfer?.files);
};
