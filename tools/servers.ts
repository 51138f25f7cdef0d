// Real servers on loopback, for the interop tests and the benchmark.
import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, readdirSync, readFileSync, rmSync, statSync, writeFileSync } from "node:fs";
import { type AddressInfo, createServer } from "node:net";
import { tmpdir, userInfo } from "node:os";
import { join } from "node:path";
import { setTimeout } from "node:timers/promises";
import { peer } from "./peers.ts";

/** A running server. Disposing of it stops it, and deletes its files. */
export interface Server extends AsyncDisposable {
  readonly origin: string;
}

export const S3_KEYS = { accessKeyId: "tester", secretAccessKey: "only-for-this-test" };

async function freePorts(count: number): Promise<number[]> {
  const servers = Array.from({ length: count }, () => createServer().listen(0, "127.0.0.1"));
  await Promise.all(servers.map((server) => once(server, "listening")));
  const ports = servers.map((server) => (server.address() as AddressInfo).port);
  await Promise.all(servers.map((server) => once(server.close(), "close")));
  return ports;
}

async function launch(
  [program, ...args]: string[],
  { folder, port }: { folder: string; port: number },
): Promise<Server> {
  const child = spawn(program, args, { cwd: folder, stdio: ["ignore", "ignore", "pipe"] });
  const closed = once(child, "close");
  const origin = `http://127.0.0.1:${port}`;
  let said = "";
  child.stderr.on("data", (text) => {
    said = (said + text).slice(-4000);
  });
  const stop = async (): Promise<void> => {
    child.kill(program.endsWith("nginx") ? "SIGTERM" : "SIGKILL");
    await closed;
    rmSync(folder, { recursive: true });
  };
  for (let tries = 0; tries < 600 && child.exitCode === null; tries++) {
    if (await fetch(origin, { method: "HEAD" }).catch(() => false)) return { origin, [Symbol.asyncDispose]: stop };
    await setTimeout(100);
  }
  await stop();
  throw new Error(`${program} did not start: ${said}`);
}

/**
 * nginx on `root`. Below `/slow/` each connection is held to 20 MB/s, below `/whole/` ranges are ignored, and `/o/r` is a
 * repository as on the Hub. `more` is added to its configuration, and `sentBytes` adds up its log.
 */
export async function startNginx(root: string, more = ""): Promise<Server & { sentBytes(): number }> {
  const folder = mkdtempSync(join(tmpdir(), "tensorfile-nginx-"));
  const [port] = await freePorts(1);
  const temporaries = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map((name) =>
    `${name}_temp_path ${folder};`
  );
  writeFileSync(
    join(folder, "nginx.conf"),
    `daemon off; user ${userInfo().username}; pid ${folder}/pid; events {}
    http {
      ${temporaries.join(" ")} sendfile on; keepalive_requests 100000;
      log_format bytes $body_bytes_sent; access_log ${folder}/log bytes;
      server {
        listen 127.0.0.1:${port}; root ${root};
        add_header Access-Control-Allow-Origin * always; add_header Access-Control-Expose-Headers * always;
        location /slow/ { alias ${root}/; limit_rate 20000000; }
        location /whole/ { alias ${root}/; max_ranges 0; }
        location /o/r/resolve/main/ { alias ${root}/; }
        location /o/r/raw/main/ { alias ${root}/; }
        ${more}
      }
    }`,
  );
  const server = await launch([peer("../sbin/nginx"), "-e", "stderr", "-c", join(folder, "nginx.conf")], {
    folder,
    port,
  });
  const sentBytes = (): number =>
    readFileSync(join(folder, "log"), "utf8").split("\n").reduce((sum, line) => sum + +line, 0);
  return { ...server, sentBytes };
}

/** nginx with the files of `root` as `o/r`, and with the lists and the hashes that a download asks the Hub for. */
export async function startHub(root: string): Promise<Server & { commit: string }> {
  const commit = "c".repeat(40);
  const files = readdirSync(root).map((path) => {
    const oid = execFileSync("sha256sum", [join(root, path)], { encoding: "utf8" }).slice(0, 64);
    const { size } = statSync(join(root, path));
    return { type: "file", path, size, oid, lfs: { oid, size, pointerSize: 0 } };
  });
  const answers = {
    revision: { id: "o/r", sha: commit, siblings: files.map(({ path }) => ({ rfilename: path })) },
    tree: files,
  };
  const locations = [
    ...Object.entries(answers).map(([name, body]) =>
      `location /api/models/o/r/${name}/ { return 200 '${JSON.stringify(body)}'; }`
    ),
    `location = /api/models/o/r { return 200 '${JSON.stringify(answers.revision)}'; }`,
    ...files.map(({ path, oid }) =>
      `location = /o/r/resolve/${commit}/${path} { alias ${root}/${path}; add_header X-Repo-Commit ${commit}; add_header X-Linked-Etag '"${oid}"'; }`
    ),
  ];
  return { ...await startNginx(root, locations.join("\n")), commit };
}

/** SeaweedFS as an S3 store that takes only requests signed with `S3_KEYS`. */
export async function startS3(): Promise<Server> {
  const folder = mkdtempSync(join(tmpdir(), "tensorfile-s3-"));
  const ports = await freePorts(8);
  const credentials = [{ accessKey: S3_KEYS.accessKeyId, secretKey: S3_KEYS.secretAccessKey }];
  const identities = [{ name: "tester", credentials, actions: ["Admin", "Read", "Write"] }];
  writeFileSync(join(folder, "s3.json"), JSON.stringify({ identities }));
  const portFlags = ["s3", "master", "volume", "filer"]
    .flatMap((part, i) => [`-${part}.port=${ports[2 * i]}`, `-${part}.port.grpc=${ports[2 * i + 1]}`]);
  const flags =
    "-ip=127.0.0.1 -ip.bind=127.0.0.1 -dir=. -s3 -s3.config=s3.json -s3.port.iceberg=0 -master.telemetry=false " +
    "-master.volumeSizeLimitMB=256 -volume.minFreeSpace=0";
  return await launch([peer("weed"), "server", ...flags.split(" "), ...portFlags], { folder, port: ports[0] });
}
