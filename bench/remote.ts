// Reading over HTTP, from nginx on loopback.
import { basename, dirname } from "node:path";
import { peer } from "../tools/peers.ts";
import { startNginx } from "../tools/servers.ts";
import { type Benchmark, library, renamed } from "./contenders.ts";
import { type BenchModel, EXECUTABLE, made, OUTPUT } from "./inputs.ts";
import type { Contender } from "./measure.ts";

/** curl, by the protocol in measure.ts, with the time that it reports itself. */
function curl(name: string, url: string, output: string): Contender {
  const script =
    `echo {}; read line; "$0" -sf -o "$2" -w '%{time_total}' "$1" | awk '{ print "{\\"ms\\":" 1000 * $1 "}" }'`;
  return { name, command: ["sh", "-c", script, peer("curl"), url, output], reads: [] };
}

function served(
  work: Omit<Benchmark, "contest">,
  path: () => { root: string; primeBytes?: number },
  contenders: (origin: string) => Contender[],
): Benchmark {
  return {
    ...work,
    async contest() {
      const { root, primeBytes } = path();
      const nginx = await startNginx(root);
      return { ...nginx, primeBytes, contenders: contenders(nginx.origin).map((one) => ({ ...one, reads: [] })) };
    },
  };
}

export function remoteBenchmarks(big: BenchModel, real: BenchModel): Benchmark[] {
  const reading = (model: BenchModel, prefix: string, work: Omit<Benchmark, "contest">): Benchmark =>
    served(work, () => ({ root: dirname(model.path), primeBytes: model.byteLength + 5e8 }), (origin) => {
      const url = `${origin}/${prefix}${basename(model.path)}`;
      return [
        ...library("remote", url),
        curl("curl to a file", url, OUTPUT),
        ...prefix ? [] : [curl("curl, discarding", url, "/dev/null")],
      ];
    });
  const shards = (): { root: string } => ({
    root: made("real.30MB", (path) => [EXECUTABLE, "shard", real.path, "--max-shard-size", "30MB", "-o", path]),
  });
  return [
    ...[big, real].map((model) =>
      reading(model, "", { title: `remote read (${model.name})`, targets: [[/file/, 0.8], [/discarding/, 0.8]] })
    ),
    reading(real, "slow/", { title: "remote read, 20 MB/s per connection (real)", targets: [[/^curl/, 3]], runs: 1 }),
    ...["0", "30"].map((delay) =>
      served(
        {
          title: `open remote shards and list, ${delay} ms added to each request (real, in 30 MB shards)`,
          targets: ["Deno", "Bun"].map((name) => [new RegExp(`^${name}, @`), 1, new RegExp(`^${name}$`)]),
          runs: 15,
        },
        shards,
        (
          origin,
        ) => [
          ...library("remote-list", `${origin}/o/r/resolve/main/`, delay),
          ...renamed("@huggingface/hub", library("hub-list", origin, delay)),
        ],
      )
    ),
  ];
}
