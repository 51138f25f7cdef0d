// A page calls no C, so the `browser` field of package.json has bundlers take this in place of binding.ts and edits.ts. If
// such a bundle runs elsewhere, it calls no C there either.

/** There is no libc. */
export function loadLibc(): null {
  return null;
}

/** Nothing reaches these without libc. */
export { loadLibc as linuxCall, loadLibc as posixCall };

/** Without libc, that cannot be known. */
export function isUnedited(): boolean {
  return false;
}
