// A site as a runtime with a disk opens it.
import type { JobOptions } from "../../engine/job_options.ts";
import { Limiter } from "../../engine/limiter.ts";
import type { Listing, Reader } from "../../listing/listing.ts";
import { listFile } from "../files/place.ts";
import { WebPlace, type WebPlaceOptions } from "../web/place.ts";
import type { Site } from "../web/site.ts";
import { TemporaryCopies } from "./copies.ts";

/**
 * Safetensors is read by ranges. A file in any other format is downloaded to a temporary folder, which is deleted when the
 * last such file is closed. What the Hub's cache has is opened there.
 */
export class CopyingPlace extends WebPlace {
  readonly #copies: TemporaryCopies;
  /** Progress is reported file by file, so they are fetched one at a time. */
  readonly #downloads = new Limiter(() => 1);
  readonly #mayMap: boolean | undefined;
  /** The open copies, and this place itself until it is disposed of. */
  #users = 1;

  constructor(site: Site, options: WebPlaceOptions & JobOptions & { readonly mmap?: boolean }) {
    super(site, options.signal, options);
    this.#copies = new TemporaryCopies(site, { signal: this.signal, onProgress: options.onProgress });
    this.#mayMap = options.mmap;
  }

  override async open<More>(path: string, reader: Reader<More>, headerBytes?: number): Promise<Listing & More> {
    const cached = this.site.hub?.cached(path);
    return cached ? listFile(cached, reader, this.#mayMap) : await super.open(path, reader, headerBytes);
  }

  override async openCopy<More>(path: string, reader: Reader<More>): Promise<Listing & More> {
    if (this.isListingOnly || this.site.hub?.cached(path)) return await this.open(path, reader);
    this.#users++;
    try {
      const copy = await this.#downloads.run(() => this.#copies.fetch(path));
      const listing = listFile(copy, reader, this.#mayMap);
      const { close } = listing;
      return Object.assign(listing, { path: this.nameOf(path), close: this.#releasing(() => close?.()) });
    } catch (error) {
      this.#release();
      throw this.#copies.renameIn(error);
    }
  }

  override [Symbol.dispose](): void {
    super[Symbol.dispose]();
    this.#release();
  }

  /** A function that calls `close` and gives up one use of the folder, the first time that it is called. */
  #releasing(close: () => void): () => void {
    const stack = new DisposableStack();
    stack.defer(() => this.#release());
    stack.defer(close);
    return () => stack.dispose();
  }

  #release(): void {
    this.#users--;
    if (this.#users === 0) this.#copies[Symbol.dispose]();
  }
}
