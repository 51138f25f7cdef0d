/** A step of a name that is a number. Matching it takes no backtracking. */
const NUMBER_STEP = /\\\.\\d\+/g;

/**
 * A regular expression that a file gives for Python, between two sources of our own. Gives `undefined` for one that could
 * take very long to match, or that JavaScript would read in another way.
 */
export function pythonRegExp(text: string, { before = "", after = "" }): RegExp | undefined {
  const count = (signs: RegExp): number => text.replace(NUMBER_STEP, "").match(signs)?.length ?? 0;
  if (/\)[*+{]|\\[1-9AZ]/.test(text) || count(/[*+?{|]/g) > 16 || count(/[*+{]/g) > 3) return undefined;
  try {
    return new RegExp(`${before}(?:${text})${after}`);
  } catch {
    // It has syntax that only Python knows.
    return undefined;
  }
}
