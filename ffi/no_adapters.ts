// Takes the place of adapters.ts in a bundle for a page. If such a bundle runs elsewhere, it calls no C there either.

/** Stands for the function of that name. */
export function adapterFor(): undefined {
  return undefined;
}
