// Merging adapters: into a dense model, into mixtures of experts, and into the fused layers of an image model.
import { statSync } from "node:fs";
import { comfyCheckout, comfyPython } from "../tools/comfy.ts";
import { ownersPython } from "../tools/peers.ts";
import { computingInput, memoryCheck } from "./computing.ts";
import { type Benchmark, commandLine, onNode, pairwise, renamed } from "./contenders.ts";
import { type BenchModel, made, OUTPUT } from "./inputs.ts";

const SCRIPT = "bench/merging.py";
const PEERS = {
  PEFT: () => [ownersPython()],
  ComfyUI: () => ["env", `PYTHONPATH=${comfyCheckout()}`, comfyPython()],
};

/** The files of a row are made only if it is run. */
interface MergeRow {
  readonly title: string;
  base(): string;
  adapters(): string[];
  readonly peer?: keyof typeof PEERS;
  /** How many times our plain cast it may take. */
  readonly casts?: number;
  /** One adapter that it should take no longer than. */
  equivalent?(): string;
}

function mergeOf(base: string, adapters: readonly string[]): ReturnType<typeof commandLine> {
  const line = ["merge", base, ...adapters.flatMap((adapter) => ["--lora", adapter]), "-o", `${OUTPUT}/`];
  return commandLine(line, [base, ...adapters]);
}

function byteLengthOf(adapter: string): number {
  return statSync(adapter.endsWith(".safetensors") ? adapter : `${adapter}/adapter_model.safetensors`).size;
}

function benchmarkOf(model: BenchModel, { title, base, adapters, peer, casts, equivalent }: MergeRow): Benchmark {
  return {
    title: `${title}, whole process (${model.name})`,
    targets: [[/^(PEFT|ComfyUI)$/, 10], ...casts ? pairwise("cast", 1 / casts) : [], ...pairwise("as one", 1 / 1.05)],
    contest() {
      const reads = [base(), ...adapters()];
      const merges = mergeOf(base(), adapters());
      const contenders = [
        ...merges,
        ...onNode(merges).filter(({ name }) => name === "Node 26"),
        ...renamed("cast", commandLine(["cast", base(), "--dtype", "F16", "-o", `${OUTPUT}/`], [base()])),
      ];
      if (equivalent) contenders.push(...renamed("as one", mergeOf(base(), [equivalent()])));
      if (peer) {
        const command = [...PEERS[peer](), SCRIPT, peer, base(), OUTPUT];
        contenders.push(
          { name: peer, command: [...command, ...adapters()], reads, runsOnce: true },
          { name: `${peer}, imports alone`, command: [...command, "imports"], reads: [], runsOnce: true },
        );
      }
      // The contenders round differently, so their outputs are not compared here. `tests/owners` checks ours.
      return { contenders, staysCached: true, primeBytes: 2.2 * model.byteLength, digestOutput: () => undefined };
    },
    checks: (results) => [memoryCheck(results, adapters().reduce((sum, adapter) => sum + byteLengthOf(adapter), 2e8))],
  };
}

/** The rows of the `merging` suite. */
export function mergingBenchmarks(model: BenchModel): Benchmark[] {
  const input = (name: string, kind: string, source: string, ...args: string[]): string =>
    made(name, (path) => [ownersPython(), SCRIPT, kind, source, path, ...args]);
  const llama = (): string => computingInput(model, "llama");
  const lora = (rank: string): string => computingInput(model, "adapter", rank);
  const flux = (): string => input(`${model.name}.flux.safetensors`, "flux", model.path);
  const rows: MergeRow[] = [
    { title: "rank 16 on a dense model", base: llama, adapters: () => [lora("16")], peer: "PEFT", casts: 2 },
    { title: "rank 128 on a dense model", base: llama, adapters: () => [lora("128")], peer: "PEFT" },
    { title: "two of rank 16", base: llama, adapters: () => [lora("16"), lora("16")], equivalent: () => lora("32") },
  ];
  for (const layout of ["apart", "stacked", "transposed", "small"]) {
    const name = `${model.name}.mixture.${layout}`;
    const base = (): string => input(name, "moe", model.path, layout);
    const adapters = (): string[] => [input(`${name}.adapter`, "moe-adapter", base())];
    rows.push({ title: `rank 16 on experts that are ${layout}`, base, adapters, peer: "PEFT", casts: 2.5 });
  }
  const castsByMethod = { "LoRA": 2.5, "LoKr": 2.5, "full-LoKr": 2.5, "LoHa": 4, "DoRA": undefined };
  for (const [method, casts] of Object.entries(castsByMethod)) {
    const adapters = (): string[] => [input(`flux.${method}.safetensors`, "flux-adapter", "-", method)];
    rows.push({ title: `${method} on Flux's fused layers`, base: flux, adapters, peer: "ComfyUI", casts });
  }
  return rows.map((row) => benchmarkOf(model, row));
}
