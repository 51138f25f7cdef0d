import type { Allocator } from "./allocator.ts";
import type { Range } from "./expression.ts";
import type { HeapLoader } from "./load.ts";
import { workspace } from "./workspace.ts";

/**
 * `input` with its latest `windowBytes` kept in a ring buffer. Several readers that go through it side by side then have
 * each byte computed once. One that falls further behind has it computed again.
 */
export function withSlidingWindow(input: HeapLoader, windowBytes: number, allocator: Allocator): HeapLoader {
  const { heap } = workspace();
  const ring = allocator.keep<Range>(windowBytes);

  /** Calls `copy` for the one or two parts of the ring that stand for `range`. */
  function forEachPart({ start, end }: Range, copy: (place: number, at: number, byteLength: number) => void): void {
    for (let at = start; at < end;) {
      const byteLength = Math.min(end - at, windowBytes - at % windowBytes);
      copy(ring.address + at % windowBytes, at, byteLength);
      at += byteLength;
    }
  }

  function load(address: number, start: number, byteLength: number): void {
    const end = start + byteLength;
    const shift = address - start;
    const isHit = ring.holds && ring.holds.start <= start && start <= ring.holds.end;
    const known = isHit ? ring.holds! : { start, end: start };
    forEachPart(
      { start, end: Math.min(end, known.end) },
      (place, at, length) => heap.copyWithin(at + shift, place, place + length),
    );
    if (end <= known.end) return;
    input.load(known.end + shift, known.end, end - known.end);
    forEachPart(
      { start: Math.max(known.end, end - windowBytes), end },
      (place, at, length) => heap.copyWithin(place, at + shift, at + shift + length),
    );
    ring.holds = { start: Math.max(known.start, end - windowBytes), end };
  }

  return { load, scratchEnd: input.scratchEnd };
}
