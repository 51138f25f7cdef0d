// Parts of the heap for operations that keep something from one load to the next.

import { UsageRangeError } from "../format/errors.ts";
import { roundUp } from "../format/shape.ts";
import { ROOMS } from "./workspace.ts";

/** Kernels run on past their last element, and a table is followed by its planes. */
export const ROOM_PADDING_BYTES = 256;

/** The rooms that have a place, with the one that was used last at the end. */
let placed: Room<unknown>[] = [];
let era = 0;

/** Says that an evaluation starts. The rooms that are not used from now on give way first. */
export function startEra(): void {
  era++;
}

/** Memory that gets a place when it is used, and may lose it, with what it `holds`, while it is not. */
export class Room<Content> {
  /** What its user has put there. */
  holds: Content | undefined;
  readonly #byteLength: number;
  #address = -1;
  #era = 0;
  #users = 0;

  constructor(byteLength: number) {
    this.#byteLength = roundUp(byteLength + ROOM_PADDING_BYTES, 64);
  }

  /** Gives its address, which is good until `leave`. */
  enter(): number {
    if (this.#address < 0) this.#place();
    else if (placed.at(-1) !== this) placed.push(...placed.splice(placed.indexOf(this), 1));
    this.#era = era;
    this.#users++;
    return this.#address;
  }

  leave(): void {
    this.#users--;
  }

  #place(): void {
    for (const room of placed.filter((room) => room.#era < era && room.#users === 0)) room.#evict();
    for (;;) {
      let start = ROOMS.start;
      for (const room of placed.toSorted((a, b) => a.#address - b.#address)) {
        if (room.#address - start < this.#byteLength) start = room.#address + room.#byteLength;
        else break;
      }
      if (start + this.#byteLength <= ROOMS.end) return void (this.#address = start, placed.push(this));
      const idle = placed.find((room) => room.#users === 0);
      if (!idle) throw new UsageRangeError("Cannot compute so much at once. Read or save the model in between.");
      idle.#evict();
    }
  }

  #evict(): void {
    placed = placed.filter((room) => room !== this);
    this.#address = -1;
    this.holds = undefined;
  }
}
