// A stack of hundreds of adapted experts is a large expression, and a chunk needs only one or two of them. Planning all
// of it for each chunk, and sending it to a thread, would take longer than the sums.

import { inputRangeOf } from "./cast.ts";
import { type Bytes, bytesAt, type Expression, firstLeafOf, type Range } from "./expression.ts";

/** An expression of the same form that gives the same `range`. Its other bytes are arbitrary, and must not be read. */
export function narrowed<Source>(expression: Expression<Bytes<Source>>, range: Range): Expression<Bytes<Source>> {
  if (expression.kind === "cast") {
    const input = narrowed(expression.inputs[0], inputRangeOf(expression, range));
    return input === expression.inputs[0] ? expression : { ...expression, inputs: [input] };
  }
  if (expression.kind !== "concat" || expression.axis !== 0) return expression;
  const { dtype, shape, byteLength } = expression;
  const rowBytes = byteLength / shape[0];
  const used: Expression<Bytes<Source>>[] = [];
  let rowsBefore = 0;
  let rowsAfter = 0;
  let start = 0;
  for (const input of expression.inputs) {
    const end = start + input.byteLength;
    if (end <= range.start) rowsBefore += input.shape[0];
    else if (start >= range.end) rowsAfter += input.shape[0];
    else used.push(input);
    start = end;
  }
  if (used.length + 2 >= expression.inputs.length) return expression;
  const { source } = firstLeafOf(used[0]);
  const [before, after] = [rowsBefore, rowsAfter].map((rows) =>
    bytesAt(source, 0, { dtype, shape: shape.with(0, rows), byteLength: rows * rowBytes })
  );
  return { ...expression, inputs: [before, ...used, after] };
}
