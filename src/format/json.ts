/** Parses JSON as Python writes it, where a number may be NaN or an infinity. Those become `null`. */
export function parsePythonJson(text: string, reviver?: (key: string, value: unknown) => unknown): unknown {
  return JSON.parse(text.replace(/(?<=[:,[]\s{0,80})-?(?:Infinity|NaN)(?=\s*[,\]}])/g, "null"), reviver);
}

/** The members of a JSON object, which may be given as its text. Anything else has none. */
export function membersOf(value: unknown): Map<string, unknown> {
  try {
    const parsed = typeof value === "string" ? JSON.parse(value) : value;
    return new Map(typeof parsed === "object" && parsed !== null ? Object.entries(parsed) : []);
  } catch {
    return new Map();
  }
}
