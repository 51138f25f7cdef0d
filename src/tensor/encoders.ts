// The kernels of kernels/encoders/. Only the jobs that quantize import this file, and with it their bytes.
import { ENCODER_KERNELS } from "../generated/encoder_kernels.ts";
import type { KernelLibrary } from "./workspace.ts";

/** What an `apply` node names as its `library` to use one of them. */
export const ENCODERS: KernelLibrary = { hex: ENCODER_KERNELS };
