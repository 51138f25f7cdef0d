// Signing, verifying and hashing.
import { join } from "node:path";
import { peer } from "../tools/peers.ts";
import { type Benchmark, commandLine, library, renamed } from "./contenders.ts";
import { type BenchModel, EXECUTABLE, made, OUTPUT } from "./inputs.ts";
import type { Contender } from "./measure.ts";

const BOTH_HASHES = "import hashlib, sys; f = open(sys.argv[1], 'rb'); hashlib.file_digest(f, 'sha256'); f.seek(0); " +
  "f.seek(8 + int.from_bytes(f.read(8), 'little')); hashlib.file_digest(f, 'sha256')";

function key(kind: "key" | "pub"): string {
  return join(
    made("keys", (path) => ["sh", "-c", 'mkdir "$1" && "$0" keygen -o "$1/k"', EXECUTABLE, path]),
    `k.${kind}`,
  );
}

/** A folder with the model, signed both ways. */
function signed(model: BenchModel, shardSize = "1TB"): string {
  const script = '"$0" sign "$1" -k "$2" --max-shard-size "$4" -o "$3" && "$0" sign "$3" -k "$2" --detached';
  return made(
    `${model.name}.signed.${shardSize}`,
    (path) => ["sh", "-c", script, EXECUTABLE, model.path, key("key"), path, shardSize],
  );
}

function modelSigning(folder: string): Contender {
  const options = ["--signature", join(folder, "model.sig"), "--public_key", key("pub")];
  return {
    name: "model_signing",
    command: [peer("model_signing"), "verify", "key", folder, ...options],
    reads: [folder],
  };
}

export function signingBenchmarks(model: BenchModel): Benchmark[] {
  const file = (): string => join(signed(model), "model.safetensors");
  const small = model.name === "real" ? "encoder.final_layer_norm.weight" : "model.norm.weight";
  const hashing = (name: string, mode: string): Contender => (
    { name, command: [peer("python"), "bench/hashing.py", mode, file()], reads: [file()] }
  );
  const whole = (title: string, targets: Benchmark["targets"], contenders: () => Contender[]): Benchmark => ({
    title: `${title}, whole process (${model.name})`,
    targets,
    contest: () => ({ contenders: contenders(), digestOutput: () => undefined, primeBytes: model.byteLength + 5e8 }),
  });
  return [
    {
      title: `verify (${model.name})`,
      targets: [[/^hashlib/, 2], [/^limit/, 0.9], [/^Deno$/, 50, /^Deno, one/], [/^Bun$/, 50, /^Bun, one/]],
      contest: () => ({
        contenders: [
          ...library("verify", file(), key("pub")),
          ...renamed("one small tensor", library("verified", file(), key("pub"), small)),
          ...renamed("verified read", library("verified", file(), key("pub"))),
          hashing("hashlib", "file"),
          hashing("limit: hashing on all cores", "limit"),
        ],
        primeBytes: model.byteLength + 5e8,
      }),
    },
    whole("verify", [[/^model_signing/, 2]], () => [
      ...commandLine(["verify", file(), "-k", key("pub")], [file()]),
      modelSigning(signed(model)),
    ]),
    ...["1TB", "300MB"].map((size) =>
      whole(`verify --detached, ${size === "1TB" ? "one file" : "shards"}`, [[/^model_signing/, 2]], () => [
        ...commandLine(["verify", signed(model, size), "-k", key("pub")], [signed(model, size)]),
        modelSigning(signed(model, size)),
      ])
    ),
    whole("hash", [[/^Python/, 2]], () => [
      ...commandLine(["hash", file()], [file()]),
      { name: "Python", command: [peer("python"), "-c", BOTH_HASHES, file()], reads: [file()] },
    ]),
    whole("sign", [[/^executable, merge/, 0.9]], () => [
      ...commandLine(["sign", model.path, "-k", key("key"), "-o", OUTPUT], [model.path]),
      ...renamed("merge", commandLine(["merge", model.path, "-o", OUTPUT], [model.path])).slice(-1),
    ]),
  ];
}
