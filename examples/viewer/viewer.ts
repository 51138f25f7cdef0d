// A page that looks into a model without a server. `deno task viewer` makes one HTML file of it.
import { type Blobs, TensorfileError } from "../../src/browser.ts";
import { Activity } from "./activity.ts";
import { byId, clipped, element, visible } from "./dom.ts";
import { droppedFiles } from "./dropped.ts";
import { hideModel, showModel } from "./model_view.ts";
import { openShown } from "./shown.ts";

const address = byId<HTMLInputElement>("url");

function open(input: string | Blobs | Promise<Blobs>, name: string): void {
  const activity = new Activity(byId("status"), `Opening ${visible(clipped(name))}`);
  const { signal } = activity;
  const isAddress = typeof input === "string";
  const advice = isAddress ? "Add its name to the address." : "Drop or choose just that one.";
  if (!isAddress) address.value = "";
  hideModel();
  activity.run(
    async () => {
      const model = await openShown(await input, name, signal);
      signal.throwIfAborted();
      showModel(model);
      return [];
    },
    (error) => error instanceof TensorfileError && error.code === "ambiguous-folder" ? [element("p", "", advice)] : [],
  );
}

function nameOf(files: FileList): string {
  return files[0].webkitRelativePath.split("/")[0] || (files.length === 1 ? files[0].name : `${files.length} files`);
}

byId("address").onsubmit = (event) => {
  event.preventDefault();
  const text = address.value.trim();
  // A password or a query may be a credential.
  open(text, text.replace(/(?<=\/\/)[^/]*@|[?#].*/gs, ""));
};
for (const id of ["files", "folder"]) {
  const picker = byId<HTMLInputElement>(id);
  byId(`pick-${id}`).onclick = () => picker.click();
  picker.onchange = () => {
    if (picker.files?.length) open([...picker.files], nameOf(picker.files));
    // Otherwise the same choice would be no change.
    picker.value = "";
  };
}
document.ondragover = (event) => {
  if (!event.dataTransfer?.types.includes("Files")) return;
  event.preventDefault();
  document.body.className = "dropping";
};
document.ondragleave = () => document.body.className = "";
document.ondrop = (event) => {
  const { dataTransfer } = event;
  document.body.className = "";
  if (!dataTransfer?.files.length) return;
  event.preventDefault();
  open(droppedFiles(dataTransfer), nameOf(dataTransfer.files));
};
