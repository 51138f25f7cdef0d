function isDigit(code: number): boolean {
  return code >= 0x30 && code <= 0x39;
}

/** Orders names as a person would, with `h.2` before `h.10`. `Intl.Collator` takes longer to load than a header. */
export function compareNames(left: string, right: string): number {
  let at = 0;
  while (at < left.length && left.charCodeAt(at) === right.charCodeAt(at)) at++;
  let leftEnd = at;
  let rightEnd = at;
  while (isDigit(left.charCodeAt(leftEnd))) leftEnd++;
  while (isDigit(right.charCodeAt(rightEnd))) rightEnd++;
  const inNumbers = isDigit(left.charCodeAt(at - 1)) || (leftEnd > at && rightEnd > at);
  // Of two numbers, the one with more digits is the greater.
  if (inNumbers && leftEnd !== rightEnd) return leftEnd - rightEnd;
  if (left === right) return 0;
  return left < right ? -1 : 1;
}
