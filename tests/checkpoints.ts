// Makes checkpoints opcode by opcode, with one character per byte, so that these tests need no Python.
import { Buffer } from "node:buffer";
import { crc32, deflateRawSync } from "node:zlib";

const field = (bytes, value) =>
  Array.from({ length: bytes }, (_, i) => String.fromCharCode(Math.floor(value / 256 ** i) % 256)).join("");

export const raw = (view) => Buffer.from(view.buffer, view.byteOffset, view.byteLength).toString("latin1");
export const int = (value) => `\x8a\x08${field(8, value)}`;
export const text = (value) => `X${field(4, Buffer.byteLength(value))}${raw(Buffer.from(value))}`;
export const tuple = (...items) => `(${items.join("")}t`;
export const global = (name) => `c${name.replace(/\.(?=\w+$)/, "\n")}\n`;
export const call = (name, ...args) => `${global(name)}${tuple(...args)}R`;
export const dict = (pairs) => `}(${Object.entries(pairs).map(([key, value]) => text(key) + value).join("")}u`;
export const object = (name, attributes) => `${global(name)})\x81${dict(attributes)}b`;

export const storage = (key = "0", type = "Float") =>
  `${tuple(text("storage"), global(`torch.${type}Storage`), text(key), text("cuda:3"), int(0))}Q`;

export function tensor(shape = [6], strides = [1], { offset = 0, from = storage(), flags = "" } = {}) {
  return call(
    "torch._utils._rebuild_tensor_v2",
    from,
    int(offset),
    tuple(...shape.map(int)),
    tuple(...strides.map(int)),
    "\x89",
    "N",
    flags,
  );
}

export const module = (parameters, modules = {}, attributes = {}) =>
  object("net.Block", {
    training: "\x88",
    _parameters: dict(parameters),
    _buffers: dict({}),
    _modules: dict(modules),
    ...attributes,
  });

/** `claims` overrides the size that a member claims to have. */
export function zip(members, { deflate = false, claims = {} } = {}) {
  let body = "";
  let directory = "";
  for (const [name, content] of Symbol.iterator in members ? members : Object.entries(members)) {
    const bytes = Buffer.from(content, "latin1");
    const packed = deflate ? raw(deflateRawSync(bytes)) : content;
    const common = field(4, 20) + field(2, deflate ? 8 : 0) + field(4, 0) + field(4, crc32(bytes)) +
      field(4, packed.length) +
      field(4, claims[name] ?? content.length) + field(2, name.length) + field(2, 0);
    directory += `PK\x01\x02\0\0${common}${field(10, 0)}${field(4, body.length)}${name}`;
    body += `PK\x03\x04${common}${name}${packed}`;
  }
  const count = field(2, members.length ?? Object.keys(members).length);
  return Buffer.from(
    `${body}${directory}PK\x05\x06\0\0\0\0${count}${count}${field(4, directory.length)}${field(4, body.length)}\0\0`,
    "latin1",
  );
}

export const COUNTING = raw(new Float32Array([0, 1, 2, 3, 4, 5]));

/** A PyTorch zip of `root`, whose storage 0 counts from 0 to 5 unless `members` says otherwise. */
export function checkpoint(root, members = {}, options = {}) {
  const all = { "data.pkl": `\x80\x02${root}.`, "data/0": COUNTING, ...members };
  return zip(Object.entries(all).map(([name, content]) => [`archive/${name}`, content]), options);
}

export function npy(descr, shape, data, fortran = false) {
  const header = `{'descr': '${descr}', 'fortran_order': ${fortran ? "True" : "False"}, 'shape': (${
    shape.map((n) => `${n},`).join("")
  }), }\n`;
  return `\x93NUMPY\x01\0${field(2, header.length)}${header}${data}`;
}
