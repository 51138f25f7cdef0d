import { table } from "../src/cli/text.ts";
import { type Benchmark, OURS } from "./contenders.ts";
import type { Result } from "./measure.ts";

export function median({ times }: Result): number {
  const sorted = times.toSorted((a, b) => a - b);
  return (sorted[(times.length - 1) >> 1] + sorted[times.length >> 1]) / 2;
}

/** A figure in three digits. */
export function digits(value: number): string {
  if (!Number.isFinite(value)) return "-";
  return value >= 100 ? value.toFixed(0) : value.toPrecision(3);
}

/** Prints the times, and our ratio to each target. */
export function report(
  { title, targets, checks }: Pick<Benchmark, "title" | "targets" | "checks">,
  results: readonly Result[],
): void {
  const rows = results.map((
    one,
  ) => [`  ${one.name}`, ...[median(one), Math.min(...one.times), one.anonymous / 1e6].map(digits)]);
  console.log(["", title, ...table([["", "median ms", "least ms", "anonymous MB"], ...rows], 1)].join("\n"));
  for (const [peers, factor, ours = OURS, slackMs = 0] of targets) {
    const [best] = results.filter(({ name }) => peers.test(name)).sort((a, b) => median(a) - median(b));
    if (!best) continue;
    const ratios = results.filter(({ name }) => ours.test(name)).map((one) => {
      const ratio = median(best) / median(one);
      return `${one.name} ${digits(ratio)}x${median(one) > median(best) / factor + slackMs ? " (short)" : ""}`;
    });
    console.log(`  against ${best.name}, target ${Number(factor.toFixed(2))}x: ${ratios.join(", ")}`);
  }
  for (const [found, isGood] of checks?.(results) ?? []) console.log(`  ${found}${isGood ? "" : " (short)"}`);
}
