// Opening, mapping, reading and saving.
import { totalmem } from "node:os";
import { peer } from "../tools/peers.ts";
import { allLoaders, alsoTuned, type Benchmark, commandLine, library, limit, python, renamed } from "./contenders.ts";
import { type BenchModel, input, OUTPUT } from "./inputs.ts";

const REFERENCE = /^safetensors mmap$/;
const TORCH = /^torch\.load$/;
const ONE_LINER = "import sys; from safetensors import safe_open; f = safe_open(sys.argv[1], 'np'); " +
  "[print(k, f.get_slice(k).get_dtype(), f.get_slice(k).get_shape()) for k in f.keys()]";

/** A job against the reference alone. */
function duel(title: string, work: string, model: BenchModel, factor: number): Benchmark {
  return {
    title: `${title} (${model.name})`,
    targets: [[REFERENCE, factor]],
    contest: () => ({ contenders: [...library(work, model.path), python(work, "mmap", model)], primeBytes: 1e9 }),
  };
}

export function headerBenchmarks(many: BenchModel): Benchmark[] {
  return [duel("open and list, first call", "list", many, 4), duel("views, first call", "views", many, 10), {
    title: "open and list, repeated (sparse 100 GB against 1 MB)",
    targets: [[/^Deno, 1 MB/, 1 / 1.5, /^Deno$/], [/^Bun, 1 MB/, 1 / 1.5, /^Bun$/]],
    contest: () => ({
      contenders: [
        ...library("list-again", input("100GB.sparse", "sparse", "100e9")),
        ...renamed("1 MB", library("list-again", input("1MB.sparse", "sparse", "1e6"))),
      ].map((one) => ({ ...one, reads: [] })),
    }),
  }];
}

export function loadingBenchmarks(model: BenchModel): Benchmark[] {
  // A warm cache beside an owned copy takes twice the model.
  const roomy = model.name !== "7b" || totalmem() > 32e9;
  const against = (work: string, cold: boolean, tuned = true) => () => ({
    contenders: [
      ...library(work, model.path),
      ...tuned ? alsoTuned(...allLoaders(work, model, roomy)) : allLoaders(work, model, roomy),
      ...work === "read" ? [limit(cold ? "read" : "copy", model.path)] : [],
    ],
    cold,
    primeBytes: model.byteLength * (roomy ? 2.2 : 0),
  });
  const title = (text: string): string => `${text} (${model.name})`;
  const works: (Benchmark | false)[] = [
    duel("open and list, repeated", "list-again", model, 2),
    duel("views, repeated", "views-again", model, 5),
    roomy && {
      title: title("views, first call: lazy, where torch.load, pickle and pread read everything"),
      targets: [[TORCH, 100]],
      contest: against("views", false, false),
    },
    roomy &&
    {
      title: title("map and touch every page, warm"),
      targets: [[TORCH, 15], [/^safetensors/, 1]],
      contest: against("touch", false),
    },
    {
      title: title("map and touch every page, cold"),
      targets: [[REFERENCE, 1.3]],
      contest: against("touch", true, false),
    },
    roomy && {
      title: title("read into owned memory, warm"),
      targets: [[TORCH, 5], [/^safetensors \w+$/, 3], [/tuned/, 1]],
      contest: against("read", false),
    },
    ...[false, true].map((cold): Benchmark => ({
      title: title(`fill the slabs of a GPU load, with no GPU, ${cold ? "cold" : "warm"}`),
      targets: ["Deno", "Bun"].map((name) => [new RegExp(`^${name}, read`), 0.85, new RegExp(`^${name}$`)]),
      contest: () => ({
        contenders: [...library("slabs", model.path), ...renamed("read", library("read", model.path))],
        cold,
        primeBytes: model.byteLength * (roomy ? 2.2 : 0),
      }),
    })),
    {
      title: title("read into owned memory, cold"),
      targets: [[/^limit/, 0.8], [/^(torch|safetensors|pickle)/, 1]],
      contest: against("read", true, roomy),
    },
    {
      title: title("save and sync"),
      targets: [[/^safetensors/, 1.3], [/^limit/, 0.9]],
      contest: () => ({
        contenders: [
          ...library("save", model.path, OUTPUT, roomy ? "owned" : "mapped"),
          ...["safetensors", "torch"].map((saver) => (
            {
              ...python("save", "mmap", model, OUTPUT, saver, roomy ? "owned" : "mapped"),
              name: saver === "torch" ? "torch.save" : saver,
            }
          )),
          limit("write", OUTPUT, model.byteLength),
        ],
        primeBytes: model.byteLength * (roomy ? 1.2 : 0),
      }),
    },
    {
      title: title("inspect, whole process"),
      targets: [[/^Python/, 5]],
      runs: 20,
      contest: () => ({
        contenders: [
          ...commandLine(["inspect", model.path], []),
          { name: "Python without PyTorch", command: [peer("python"), "-c", ONE_LINER, model.path], reads: [] },
        ],
        digestOutput: () => undefined,
      }),
    },
  ];
  return works.filter((work) => work !== false);
}
