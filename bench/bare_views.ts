// bare_views.ts FILE: the least that a first `open` and all views can take, for a file under 4 GiB. It checks nothing.
import { fstatSync, openSync, readSync } from "node:fs";
import process from "node:process";
import { mapFile } from "../ffi/mapping.ts";

console.log(JSON.stringify({ anonymous: 0 }));
readSync(0, new Uint8Array(16));
const start = performance.now();
const fd = openSync(process.argv[2], "r");
const file = mapFile(fd, 0, fstatSync(fd).size)!;
const end = 8 + new DataView(file.buffer, file.byteOffset).getUint32(0, true);
const views = new Map<string, Uint8Array>();
const header = JSON.parse(new TextDecoder().decode(file.subarray(8, end)));
for (const name in header) {
  const offsets = header[name].data_offsets;
  if (offsets) views.set(name, file.subarray(end + offsets[0], end + offsets[1]));
}
console.log(JSON.stringify({ ms: performance.now() - start, anonymous: 0 }));
