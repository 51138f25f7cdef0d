/** The file that has the settings of a PEFT adapter. */
export const PEFT_CONFIG = "adapter_config.json";
/** How PEFT, diffusers, kohya and LyCORIS name the tensors of an adapter. */
const ADAPTER_NAME = /(?:^|[._])(?:lora|lokr|hada|b?oft|ia3|vera)[._]|\.(?:alpha|dora_scale|diff|diff_b)$/;

/** Whether the tensors of these `names`, in the file at `path`, are an adapter. */
export function isAdapter(names: readonly string[], path = ""): boolean {
  const count = names.filter((name) => ADAPTER_NAME.test(name)).length;
  return /(?:^|[/\\])adapter_model\.[^/\\]*$/.test(path) || count > names.length / 2 ||
    (count > 0 && names.every((name) => name.startsWith("base_model.")));
}
