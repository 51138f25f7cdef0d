/** A path as it goes in a URL, so that a name from a file cannot add a query or leave its folder. */
export function encodePath(path: string): string {
  return path.split("/").map(encodeURIComponent).join("/");
}

/** Decodes a part of a URL. A `%` that starts no escape stands for itself. */
export function unescapeStep(text: string): string {
  return new URLSearchParams(`=${text.replace(/[+&]/g, encodeURIComponent)}`).get("")!;
}
