// Where mlx-lm's models differ from those of transformers.

/** mlx-lm has a stack for each projection of the experts, in a module with one of these names. */
const EXPERTS = /^(.*)\.(?:switch_mlp|experts\.switch_glu|experts)\.(\w+)$/s;

/** For each of its projections: the stacks of transformers that may hold it, and its place in them. */
const PROJECTIONS: ReadonlyMap<string, readonly (readonly [stack: string, position: number])[]> = new Map([
  ["gate_proj", [["gate_up_proj", 0]]],
  ["up_proj", [["gate_up_proj", 1], ["up_proj", 0]]],
  ["down_proj", [["down_proj", 0]]],
  ["fc1", [["up_proj", 0]]],
  ["fc2", [["down_proj", 0]]],
]);

/** The places that a stack of mlx-lm's may have among the stacks of transformers. */
export function stacksOfMlx(layer: string): { name: string; position: number }[] {
  const [, block, projection] = EXPERTS.exec(layer) ?? [];
  const stacks = PROJECTIONS.get(projection) ?? [];
  return stacks.map(([stack, position]) => ({ name: `${block}.experts.${stack}`, position }));
}

/** The reverse: the names that mlx-lm may store one projection of a stack of transformers under. */
export function mlxNamesOf(stack: string, position: number): string[] {
  const [, block, leaf] = EXPERTS.exec(stack) ?? [];
  return [...PROJECTIONS].filter(([, places]) => places.some((place) => place[0] === leaf && place[1] === position))
    .map(([projection]) => `${block}.switch_mlp.${projection}.weight`);
}
