// How much of an adapter goes into each component of its base.

import { COMPONENT_ALIASES } from "../../architectures/image_adapters.ts";
import { UsageError, UsageRangeError } from "../../format/errors.ts";
import { isRecord, mustBe } from "../../format/options.ts";
import { quote, quoteSome } from "../../format/text.ts";
import type { AdapterChange } from "./change.ts";

/**
 * A number, or one for each component: `diffusion_model` (or `unet`, or `transformer`), `text_encoder`,
 * `text_encoder_2`, `text_encoder_3`, `text_encoders` for all of those, and `default` for the rest.
 */
export type AdapterStrength = number | Readonly<Record<string, number>>;

/** What an adapter does to one component. */
export interface ComponentChanges {
  /** Its name, if the model has components. */
  readonly component?: string;
  /** Absent if the base lacks the component. */
  readonly changes?: readonly AdapterChange[];
  /** What else the user should know. */
  readonly note?: string;
}

/** The key of the strength for the components that are not named. */
export const OTHER_COMPONENTS = "default";

/** `strength` by key. Throws unless all are finite numbers. */
export function strengthsByKey(strength: AdapterStrength): Map<string, number> {
  const entries = isRecord(strength) ? Object.entries(strength) : [[OTHER_COMPONENTS, strength] as const];
  for (const [, value] of entries) {
    if (typeof value !== "number") throw mustBe("A strength", "a number, or one for each component", value);
    if (!Number.isFinite(value)) throw new UsageRangeError(`The strength ${value} is not a finite number.`);
  }
  return new Map(entries);
}

/** The strength of each of the `parts` of the adapter `label`. Throws for a key that is for none of them. */
export function strengthsOf(
  parts: readonly ComponentChanges[],
  strengths: ReadonlyMap<string, number>,
  label: string,
): number[] {
  const components = parts.flatMap(({ component }) => component ?? []);
  const meaningOf = (key: string): readonly string[] => COMPONENT_ALIASES.get(key) ?? [key];
  // A key for one component overrides a key for several.
  const keys = [...strengths.keys()].filter((key) => key !== OTHER_COMPONENTS)
    .sort((a, b) => meaningOf(a).length - meaningOf(b).length);
  for (const key of keys) {
    const twin = keys.find((other) => other !== key && String(meaningOf(other)) === String(meaningOf(key)));
    if (twin) throw new UsageError(`The strengths of ${quote(key)} and ${quote(twin)} are for one component.`);
    if (meaningOf(key).some((name) => components.includes(name))) continue;
    const own = components.length > 0 ? `It has parts for ${quoteSome(components)}.` : "It takes one strength.";
    throw new UsageError(`There is a strength for ${quote(key)}, but ${label} has no such part. ${own}`);
  }
  return parts.map(({ component }) => {
    const key = keys.find((key) => meaningOf(key).includes(component!)) ?? OTHER_COMPONENTS;
    return strengths.get(key) ?? 1;
  });
}
