import { siteOf } from "../io/web/address.ts";
import { WebPlace } from "../io/web/place.ts";
import {
  type AddressOpener,
  type ModelInput,
  type OpenModelOptions,
  openModelWith,
  siteOptionsOf,
} from "./open_model.ts";
import type { AnyModel } from "./summary.ts";
import { openOnSite } from "./web.ts";

/**
 * `openModel` of `./ops` for a page, which has no disk: a string is a URL, and every format is read by ranges.
 *
 * ```ts
 * import { readFileSync } from "node:fs";
 *
 * const model = await openModel(new Blob([readFileSync("last.ckpt")]), { select: "state_dict" });
 * console.log(model.summary.format, await model.read());
 * ```
 */
export function openModel(input: ModelInput, options: OpenModelOptions = {}): Promise<AnyModel> {
  return openModelWith(openByRanges, input, options);
}

const openByRanges: AddressOpener = (url, request) => {
  const webOptions = siteOptionsOf(request);
  return openOnSite(
    new WebPlace(siteOf(url, webOptions), request.signal, { isListingOnly: false, webOptions }),
    request,
  );
};
