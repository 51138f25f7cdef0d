/**
 * Loads models to NVIDIA GPUs through the driver alone, with no toolkit and no addon. Nothing else loads `libcuda`.
 *
 * ```ts
 * import { open } from "@tensorfile/tensorfile";
 * import { devices, loadToDevice } from "@tensorfile/tensorfile/cuda";
 *
 * console.log(devices());
 * using weights = await loadToDevice(open("gpt2"), { device: 0 });
 * console.log(weights.get("wte.weight")!.pointer);
 * ```
 *
 * @module
 */
export type { DeviceMemory } from "./allocation.ts";
export { type DeviceInfo, devices } from "./context.ts";
export type { DeviceTensor, DeviceTensors } from "./device_tensors.ts";
export { DeviceLoader, type LoadOptions, loadToDevice, type LoadToDeviceOptions } from "./loader.ts";
