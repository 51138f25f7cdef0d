// Opening and listing single files on behalf of one model.
import type { ByteSource } from "../engine/source.ts";
import { type Steps, wait } from "../engine/steps.ts";
import type { Candidate, Header } from "../format/header_reader.ts";
import { latin1TextOf } from "../format/latin1.ts";
import { SNIFF_BYTES } from "../format/wrong_file.ts";
import type { Container } from "../formats/container.ts";
import { detect, isSafetensorsFormat, notRead } from "../formats/detect.ts";
import { extentOf } from "../formats/extent.ts";
import type { FileFormat, ModelFormat } from "../formats/format.ts";
import type { PickleUsage } from "../formats/pytorch/pickle.ts";
import type { Place } from "../io/place.ts";
import { type Listing, noHeader, type Reader } from "../listing/listing.ts";

/** A file whose format is known. Unless that is safetensors, its tensors are in its container. */
export interface ListedModelFile extends Listing {
  readonly format: FileFormat;
  readonly container: Container | undefined;
}

/** Opens the files of one model, and closes them all if the model cannot be opened. */
export class FileOpener {
  /** The paths of the files that it has opened. */
  readonly paths: string[] = [];
  readonly #place: Place;
  readonly #formats: readonly ModelFormat[];
  readonly #usage: PickleUsage | undefined;
  readonly #listings: Listing[] = [];
  #isAbandoned = false;

  constructor(place: Place, { formats, usage }: { formats: readonly ModelFormat[]; usage?: PickleUsage }) {
    this.#place = place;
    this.#formats = formats;
    this.#usage = usage;
  }

  /** Lists a file in the format that its first bytes show. */
  *list(path: string, headerBytes?: number): Steps<ListedModelFile> {
    const place = this.#place;
    const listing = yield* wait(place.open(path, (file, listing) => {
      const format = this.#formatOf(file, listing.path ?? "");
      const isCopiedFirst = place.openCopy !== undefined && !isSafetensorsFormat(format);
      return isCopiedFirst ? { ...noHeader(), format, container: undefined } : this.#listAs(format, file, listing);
    }, headerBytes));
    const { format, container } = listing;
    if (container || isSafetensorsFormat(format)) return this.#keep(path, listing);
    listing.close?.();
    return yield* this.open(path, (file, listing) => this.#listAs(format, file, listing));
  }

  /** Opens a file of a checkpoint with `reader`. */
  *open<More>(path: string, reader: Reader<More>): Steps<Listing & More> {
    const place = this.#place;
    return this.#keep(path, yield* wait(place.openCopy?.(path, reader) ?? place.open(path, reader)));
  }

  /** Closes what has been opened, and what is still being opened once it arrives. */
  abandon(): void {
    this.#isAbandoned = true;
    for (const listing of this.#listings.splice(0)) listing.close?.();
  }

  /** A file that no format knows goes to the reader of safetensors, whose error says what it is instead. */
  #formatOf(file: Candidate, path: string): FileFormat {
    const head = latin1TextOf(file.start(Math.min(SNIFF_BYTES, file.byteLength)));
    const format = detect(this.#formats, head, path) ?? this.#formats.find(isSafetensorsFormat)!;
    if (format.kind === "unread") throw notRead(format);
    return format;
  }

  #listAs(
    format: FileFormat,
    file: Candidate,
    listing: Listing,
  ): Header<Listing> & Pick<ListedModelFile, "format" | "container"> {
    const listed = format.list(extentOf(file as Candidate & ByteSource), { listing, usage: this.#usage });
    return "entries" in listed
      ? { ...listed, format, container: undefined }
      : { ...noHeader(), format, container: listed };
  }

  #keep<T extends Listing>(path: string, listing: T): T {
    this.paths.push(path);
    this.#listings.push(listing);
    if (this.#isAbandoned) this.abandon();
    return listing;
  }
}
