// The chart of docs/benchmarks.md: the `headline` suite draws it from the run that it has just made.
import type { Result } from "./measure.ts";
import { digits, median } from "./report.ts";

const WIDTH = 760;
const LABEL = 215;
const NOTE = 80;
const ROW = 19;
const COLOURS = { ours: "#2563eb", peer: "#9aa3af", limit: "#d7dbe0" };

function text(x: number, y: number, content: string, attributes = ""): string {
  return `<text x="${x.toFixed(0)}" y="${y}" ${attributes}>${
    content.replaceAll("&", "&amp;").replaceAll("<", "&lt;")
  }</text>`;
}

function colourOf(contender: string): string {
  if (/^(Deno|Bun|executable)/.test(contender)) return COLOURS.ours;
  return contender.startsWith("limit") ? COLOURS.limit : COLOURS.peer;
}

/** Bars of median times, with a scale for each job. */
export function chartOf(jobs: readonly { title: string; results: readonly Result[] }[], machine: string): string {
  const parts: string[] = [];
  let y = 8;
  for (const { title, results } of jobs) {
    const longest = Math.max(...results.map(median));
    y += 24;
    parts.push(text(12, y, title, 'font-weight="600" font-size="14"'));
    for (const result of results.toSorted((a, b) => median(a) - median(b))) {
      const { name } = result;
      const length = (WIDTH - LABEL - NOTE) * median(result) / longest;
      const colour = colourOf(name);
      y += ROW;
      parts.push(
        text(LABEL - 8, y, name, 'text-anchor="end"'),
        `<rect x="${LABEL}" y="${y - 11}" width="${length.toFixed(1)}" height="14" fill="${colour}"/>`,
        text(LABEL + length + 6, y, `${digits(median(result))} ms`),
      );
    }
    y += 6;
  }
  return [
    `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 ${WIDTH} ${
      y + 32
    }" font-family="sans-serif" font-size="12" fill="#1f2937">`,
    `<rect width="100%" height="100%" fill="#fff"/>`,
    ...parts,
    text(12, y + 20, `Median time: shorter is better, and tensorfile is blue. ${machine}`, 'fill="#5d6470"'),
    "</svg>\n",
  ].join("\n");
}
