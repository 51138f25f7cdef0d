import { Buffer } from "node:buffer";
import { createHash } from "node:crypto";
import { once } from "node:events";
import { createServer } from "node:http";

/**
 * A loopback server of `files`, with ranges and ETags. `server.fault(exchange)` may change an answer before it goes:
 * `status`, `headers` and `body`, and `cut` or `stall`, the number of bytes after which it hangs up or falls silent.
 */
export async function serve(files = {}, fault = undefined) {
  const tags = new WeakMap();
  const sockets = new Set();
  const server = createServer(async (request, response) => {
    const url = new URL(request.url, "http://x");
    const path = decodeURIComponent(url.pathname.slice(1));
    const exchange = {
      path,
      url,
      request: request.headers,
      number: self.log.length,
      ...answer(files[path], request.headers.range),
    };
    self.log.push(exchange);
    await self.fault?.(exchange);
    const { status, body = new Uint8Array(), cut, stall, chunked } = exchange;
    if (stall === -1) return;
    const headers = Object.entries({ "content-length": chunked ? undefined : body.length, ...exchange.headers });
    response.writeHead(status, Object.fromEntries(headers.filter(([, value]) => value !== undefined)));
    const sent = Buffer.from(body.buffer, body.byteOffset, Math.min(body.length, cut ?? stall ?? Infinity));
    self.sentBytes += sent.length;
    if (sent.length === body.length) return response.write(sent, () => response.end());
    response.flushHeaders();
    response.write(sent, () => cut === undefined || setTimeout(() => request.socket.destroy(), 20));
  });

  function answer(file, range) {
    if (!file) return { status: 404, headers: {} };
    if (!tags.has(file)) tags.set(file, `"${createHash("md5").update(file).digest("hex")}"`);
    const headers = { etag: tags.get(file) };
    const [, first, last] = /^bytes=(\d+)-(\d+)$/.exec(range ?? "") ?? [];
    if (first === undefined) return { status: 200, headers, body: file, file };
    if (+first >= file.length) return { status: 416, headers: { "content-range": `bytes */${file.length}` }, file };
    const body = file.subarray(+first, +last + 1);
    headers["content-range"] = `bytes ${first}-${+first + body.length - 1}/${file.length}`;
    return { status: 206, headers, body, file };
  }

  server.on("connection", (socket) => sockets.add(socket.on("error", () => {})));
  await once(server.listen(0, "127.0.0.1"), "listening");
  const origin = `http://127.0.0.1:${server.address().port}`;
  const self = {
    origin,
    files,
    fault,
    log: [],
    sentBytes: 0,
    url: (path) => `${origin}/${path}`,
    async [Symbol.asyncDispose]() {
      for (const socket of sockets) socket.destroy();
      server.closeAllConnections();
      await new Promise((resolve) => server.close(resolve));
    },
  };
  return self;
}

/** A fault: the whole file, whatever was asked for. */
export function ignoreRange(exchange) {
  if (!exchange.file) return;
  Object.assign(exchange, { status: 200, body: exchange.file });
  delete exchange.headers["content-range"];
}
