// A page that looks into a model without a server. `deno task viewer` makes one HTML file of it.
import { type Blobs, escapeText, TensorfileError } from "../../src/browser.ts";
import { Activity } from "./activity.ts";
import { byId, element } from "./dom.ts";
import { droppedFiles, hasFolder, LINKS_ADVICE, NO_FILES } from "./dropped.ts";
import { hideModel, showModel } from "./model_view.ts";
import { clipped } from "./text.ts";
import { openViewed } from "./viewed_model.ts";

/** How the user has given a model. */
type InputKind = "address" | "files" | "folder";

/** The failures of a folder that its links would explain, since the browser leaves those out. */
const MISSING_FILE_CODES = ["file-not-found", "missing-shard", "not-safetensors"];

const address = byId<HTMLInputElement>("url");

function open(input: string | Blobs | Promise<Blobs>, name: string, kind: InputKind): void {
  const activity = new Activity(byId("status"), `Opening ${escapeText(clipped(name))}`);
  const { signal } = activity;
  if (kind !== "address") address.value = "";
  hideModel();
  activity.run(
    async () => {
      const model = await openViewed(await input, name, signal);
      signal.throwIfAborted();
      showModel(model);
      return [];
    },
    (error) => adviceFor(error, kind).map((advice) => element("p", "", advice)),
  );
}

function adviceFor(error: unknown, kind: InputKind): string[] {
  if (!(error instanceof TensorfileError)) return [];
  if (error.code === "ambiguous-folder") {
    return [kind === "address" ? "Add its name to the address." : "Drop or choose just that one."];
  }
  return kind === "folder" && MISSING_FILE_CODES.includes(error.code) ? [LINKS_ADVICE] : [];
}

function nameOf(files: FileList): string {
  return files[0].webkitRelativePath.split("/")[0] || (files.length === 1 ? files[0].name : `${files.length} files`);
}

byId("address").onsubmit = (event) => {
  event.preventDefault();
  const text = address.value.trim();
  // A password or a query may be a credential.
  open(text, text.replace(/(?<=\/\/)[^/]*@|[?#].*/gs, ""), "address");
};
for (const kind of ["files", "folder"] as const) {
  const picker = byId<HTMLInputElement>(kind);
  byId(`pick-${kind}`).onclick = () => picker.click();
  picker.onchange = () => {
    if (picker.files?.length) open([...picker.files], nameOf(picker.files), kind);
    else if (kind === "folder") open(Promise.reject(new Error(NO_FILES)), "the folder", kind);
    // Without this, choosing the same file again would fire no event.
    picker.value = "";
  };
}
// A browser may report a folder in which it finds no file as a cancelled choice.
byId("folder").oncancel = () => {
  if (Activity.current && !Activity.current.signal.aborted) return;
  byId("status").replaceChildren(element("p", "faint", `No files were chosen. ${LINKS_ADVICE}`));
};
document.ondragover = (event) => {
  if (!event.dataTransfer?.types.includes("Files")) return;
  event.preventDefault();
  document.body.classList.add("dropping");
};
document.ondragleave = () => document.body.classList.remove("dropping");
document.ondrop = (event) => {
  const { dataTransfer } = event;
  document.body.classList.remove("dropping");
  if (!dataTransfer?.files.length) return;
  event.preventDefault();
  open(droppedFiles(dataTransfer), nameOf(dataTransfer.files), hasFolder(dataTransfer) ? "folder" : "files");
};
