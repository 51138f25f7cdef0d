import { createHash } from "node:crypto";
import { serve } from "./server.ts";

export const COMMIT = "c".repeat(40);

/** A Hub on loopback with one repository, whose files of 1,000 bytes or more are on another host. */
export async function serveHub(repository, files) {
  const stack = new AsyncDisposableStack();
  const cdn = stack.use(await serve(files));
  const hashOf = (algorithm, ...parts) =>
    `"${parts.reduce((hash, part) => hash.update(part), createHash(algorithm)).digest("hex")}"`;
  const hub = stack.use(
    await serve({}, (exchange) => {
      const [, name] = new RegExp(`^${repository}/resolve/\\w+/(.*)`).exec(exchange.path) ?? [];
      const file = files[name];
      const headers = { "x-repo-commit": COMMIT };
      if (exchange.path.startsWith(`api/models/${repository}/`)) {
        const siblings = Object.keys(files).map((rfilename) => ({ rfilename }));
        Object.assign(exchange, {
          status: 200,
          body: new TextEncoder().encode(JSON.stringify({ sha: COMMIT, siblings })),
        });
      } else if (!file) exchange.headers = headers;
      else if (file.length < 1000) {
        Object.assign(exchange, {
          status: 200,
          body: file,
          headers: { ...headers, etag: hashOf("sha1", `blob ${file.length}\0`, file) },
        });
      } else {
        const linked = { "x-linked-etag": hashOf("sha256", file), "x-linked-size": file.length };
        Object.assign(exchange, { status: 302, headers: { ...headers, ...linked, location: cdn.url(name) } });
      }
    }),
  );
  return Object.assign(stack, { hub, cdn });
}
