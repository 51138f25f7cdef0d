// What a checkpoint holds beside its weights. These tensors come and go between the checkpoints of one family.

/**
 * - `constant`: computed from the configuration, and never trained, such as the noise schedule or `position_ids`.
 * - `sampler`: its presence, or its value, makes a loader sample in another way.
 * - `ema`: the moving average of the weights that a trainer keeps, and that loaders do not read.
 */
export type BookkeepingKind = "constant" | "sampler" | "ema";

const CONSTANT = /(?:^|\.)position_ids$|^model_ema\.(?:decay|num_updates)$/;
const SCHEDULE =
  /^(?:\w*alphas_cumprod(?:_prev)?|posterior_(?:variance|log_variance_clipped|mean_coef[12])|(?:denoiser|model_sampling)\.(?:log_)?sigmas)$/;
/** Parts of the schedule whose names any other model might give to a parameter. */
const VAGUE_SCHEDULE = /^(?:betas|logvar|lvlb_weights|(?:log_)?sigmas)$/;
const DIFFUSION_SIGN = /^(?:model\.diffusion_model\.|alphas_cumprod$)/;
const SAMPLER = /^(?:v_pred|ztsnr|edm_(?:mean|std)|edm_vpred\.sigma_(?:min|max))$/;
const EMA = /(?:^|\.)model_ema\./;

/** Whether a tensor belongs to a trainer's moving average of the weights. */
export function isEma(name: string): boolean {
  return EMA.test(name);
}

/** Whether a model that has a moving average also has the weights that it averages. */
export function hasWeightsBesideEma(names: readonly string[]): boolean {
  const has = (start: string): boolean => names.some((name) => name.startsWith(start));
  if (has("model_ema.diffusion_model")) return has("model.diffusion_model.");
  const kindOf = bookkeepingAmong(names);
  return names.some((name) => kindOf(name) === undefined);
}

/** For a model with these `names`: what kind of bookkeeping a tensor is, or `undefined` for a weight. */
export function bookkeepingAmong(names: readonly string[]): (name: string) => BookkeepingKind | undefined {
  const isDiffusion = names.some((name) => DIFFUSION_SIGN.test(name));
  return (name) => {
    if (CONSTANT.test(name) || SCHEDULE.test(name) || (isDiffusion && VAGUE_SCHEDULE.test(name))) return "constant";
    if (SAMPLER.test(name)) return "sampler";
    return isEma(name) ? "ema" : undefined;
  };
}
