// The layers that transformers stores as inputs by outputs. The table of model types has them too, but a selection cannot
// wait for that to load.

const TYPES: readonly unknown[] = ["clvp", "decision_transformer", "gpt-sw3", "gpt2", "imagegpt", "openai-gpt"];
const LAYER = /\.(?:c_attn|q_attn|c_fc|c_proj)\.$/;

/** Whether the layer `module`, given with its last dot, is a `Conv1D` in a model of this type. */
export function isConv1d(modelType: unknown, module: string): boolean {
  return TYPES.includes(modelType) && LAYER.test(module);
}
