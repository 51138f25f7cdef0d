// Random slices, and a slow oracle for them that shares nothing with the product.
import fc from "fast-check";
import { Tensor } from "../mod.ts";

function specFor(length) {
  const bound = fc.option(fc.integer({ min: -length - 2, max: length + 2 }), { freq: 2 });
  const range = fc.tuple(bound, bound, fc.constantFrom(null, 1, 1, 2, 3, 7, -1, -2));
  return fc.oneof(
    fc.constant(null),
    range,
    range,
    ...length > 0 ? [fc.integer({ min: -length, max: length - 1 })] : [],
  );
}

/** A shape with a slice of it. */
export function sliceCase(shapes = fc.array(fc.nat(9), { maxLength: 4 })) {
  return shapes.chain((shape) => fc.tuple(fc.constant(shape), fc.tuple(...shape.map(specFor))));
}

function indicesOf(spec, length) {
  const wrap = (index) => index < 0 ? index + length : index;
  if (typeof spec === "number") return [wrap(spec)];
  const [start, end, givenStep] = spec ?? [];
  const step = givenStep ?? 1;
  const all = Array.from({ length }, (_, i) => i);
  const within = step > 0
    ? all.filter((i) => i >= wrap(start ?? 0) && i < wrap(end ?? length))
    : all.reverse().filter((i) => i <= wrap(start ?? length) && (typeof end !== "number" || i > wrap(end)));
  return within.filter((_, i) => i % step === 0);
}

export function sliceByIndices({ dtype, shape, bytes }, specs) {
  const axes = shape.map((length, axis) => indicesOf(specs[axis], length));
  const flat = axes.reduce((outer, indices, axis) => outer.flatMap((at) => indices.map((i) => at * shape[axis] + i)), [
    0,
  ]);
  const size = bytes.length / (shape.reduce((a, b) => a * b, 1) || 1);
  const result = new Uint8Array(flat.length * size).map((_, i) => bytes[flat[Math.floor(i / size)] * size + i % size]);
  return new Tensor(
    dtype,
    axes.filter((_, axis) => typeof specs[axis] !== "number").map(({ length }) => length),
    result,
  );
}
