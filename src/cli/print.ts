import process from "node:process";
import { Buffer } from "node:buffer";
import { writeSync } from "node:fs";
import { IS_WINDOWS } from "../io/files/paths.ts";
import { codeOf, systemError } from "../io/files/system_error.ts";

const STANDARD_OUTPUT = 1;
const BATCH_LINES = 250;

let buffer = Buffer.alloc(0);

/**
 * Writes lines, or the pieces of one, to standard output. Throws `io-error` if that fails, as on a full disk, where
 * `console.log` would report nothing.
 */
export async function print(lines: Iterable<string>, separator = "\n"): Promise<void> {
  let batch: string[] = [];
  try {
    for (const line of lines) {
      if (batch.length === BATCH_LINES) {
        await write(batch.join(separator) + separator);
        batch = [];
      }
      batch.push(line);
    }
    if (batch.length > 0) await write(`${batch.join(separator)}\n`);
  } catch (error) {
    // A reader such as `head` closes the pipe once it has what it wants. Node on Windows calls that EOF.
    if (!["EPIPE", "EOF"].includes(codeOf(error)!)) throw systemError("write the report to", "standard output", error);
  }
}

async function write(text: string): Promise<void> {
  // A Windows console does not take UTF-8 bytes.
  if (IS_WINDOWS && process.stdout.isTTY) return void process.stdout.write(text);
  // One buffer serves all batches: the garbage collector is slow to notice dropped ones.
  if (buffer.length < 3 * text.length) buffer = Buffer.allocUnsafe(3 * text.length);
  const bytes = buffer.subarray(0, buffer.write(text));
  for (let done = 0; done < bytes.length;) {
    try {
      done += writeSync(STANDARD_OUTPUT, bytes, done, bytes.length - done);
    } catch (error) {
      if (codeOf(error) !== "EAGAIN") throw error;
      await new Promise((resolve) => setTimeout(resolve, 1));
    }
  }
}
