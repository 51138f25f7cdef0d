// Which kernels take one dtype to another. Every dtype is decoded to F32, F64 or a 64-bit integer and encoded from
// one, so each conversion is written once. A route that narrows twice rounds to odd first, which equals rounding once.
import { type Dtype, FACTS, type Minifloat } from "../format/dtype.ts";
import { UsageError } from "../format/errors.ts";
import { type Step, workspace } from "./workspace.ts";

const DECODE_ONLY: readonly Dtype[] = ["F8_E8M0", "F6_E2M3", "F6_E3M2", "F4"];

/** Throws unless values can be cast from `from` to `to`. */
export function checkCast(from: Dtype, to: Dtype): void {
  if (from === to) return;
  if (from === "C64" || to === "C64") {
    throw new UsageError(`Cannot cast ${from} to ${to}: complex values are not cast.`);
  }
  if (DECODE_ONLY.includes(to)) throw new UsageError(`Cannot cast ${from} to ${to}: ${to} is read but not encoded.`);
}

/** The steps from `from` to `to`, which `checkCast` has allowed. */
export function route(from: Dtype, to: Dtype, saturate = false): readonly Step[] {
  // These casts cannot overflow, so one route serves with and without saturation. That keeps its table from being stored twice.
  const exact = FACTS[from].bits <= 8 && (to === "F32" || to === "BF16");
  const variant = Number(saturate && !exact);
  const { routes } = workspace();
  routes[from] ??= {};
  routes[from][to] ??= [];
  const known = routes[from][to];
  known[variant] ??= from === to ? [] : findRoute(from, to, saturate);
  return known[variant];
}

function findRoute(from: Dtype, to: Dtype, saturate: boolean): Step[] {
  const { kernels: k } = workspace();
  const source = FACTS[from];
  const target = FACTS[to];
  const fromSigned = source.kind === "signed";
  const toSigned = target.kind === "signed";
  if (source.minifloat && source.bits === 8) {
    return to === "BF16" ? [fp8Decoder(from)] : [...route(from, "BF16"), ...route("BF16", to, saturate)];
  }
  if (from === "BF16" && to === "F16") return [(a, b, n, spare) => k.bf16ToF16(a, b, n, saturate, spare)];

  const toInteger = toSigned || target.kind === "unsigned";
  const narrow = (signed: boolean): Step => (a, b, n) =>
    k.narrowInteger(a, b, n, saturate, signed, target.bits / 8, toSigned);
  const steps: Step[] = [];
  let wide = from === "F64";
  if ((fromSigned || source.kind === "unsigned") && (source.bits > 8 || toInteger)) {
    if (source.bits < 64) steps.push((a, b, n) => k.widenInteger(a, b, n, source.bits / 8, fromSigned));
    if (toInteger) return [...steps, narrow(fromSigned)];
    steps.push((a, b, n) => k.integerToF64(a, b, n, fromSigned, to !== "F64"));
    wide = true;
  } else if (!wide) {
    if (to === "F32") return decodeToF32(from);
    steps.push(...route(from, "F32"));
  }

  if (target.kind === "float" && to !== "F64") {
    if (wide) steps.push((a, b, n) => k.f64ToF32(a, b, n, saturate, to !== "F32"));
    return [...steps, ...encodeFromF32(to, saturate)];
  }
  if (!wide) steps.push(k.f32ToF64);
  if (to === "BOOL") steps.push(k.f64ToBool);
  if (toInteger) steps.push((a, b, n) => k.f64ToInteger(a, b, n, saturate, toSigned), narrow(toSigned));
  return steps;
}

function decodeToF32(dtype: Dtype): Step[] {
  const { kernels: k, keepTable } = workspace();
  if (dtype === "BF16") return [k.bf16ToF32];
  if (dtype === "F16") return [k.f16ToF32];
  const { bits } = FACTS[dtype];
  const table = keepTable(Float32Array.from({ length: 2 ** bits }, (_, code) => valueOf(dtype, code)));
  const lookUp: Step = (a, b, n) => k.bytesToF32(a, b, n, table);
  return bits === 8 ? [lookUp] : [(a, b, n) => k.unpack(a, b, n, bits), lookUp];
}

function fp8Decoder(dtype: Dtype): Step {
  const { kernels: k, keepTable } = workspace();
  const minifloat = FACTS[dtype].minifloat!;
  const { exponentBits, mantissaBits, bias } = minifloat;
  const { nan } = specialCodes(minifloat);
  const mask = 2 ** (exponentBits + mantissaBits) - 1;
  const shift = 7 - mantissaBits;
  const rebias = (127 - bias) << 7;
  const codes = Array.from({ length: 16 }, (_, place) => (place - 4) & mask);
  const bits = new Uint32Array(Float32Array.from(codes, (code) => valueOf(dtype, code)).buffer);
  const corrections = codes.map((code, i) => (bits[i] >>> 16) - (code << shift) - rebias);
  const table = keepTable(Uint8Array.from([...corrections, ...corrections.map((value) => value >> 8)]));
  return (a, b, n) => k.fp8ToBf16(a, b, n, mask, shift, rebias, nan, table);
}

function encodeFromF32(dtype: Dtype, saturate: boolean): Step[] {
  const { kernels: k } = workspace();
  if (dtype === "F32") return [];
  if (dtype === "BF16") return [(a, b, n) => k.f32ToBf16(a, b, n, saturate)];
  if (dtype === "F16") return [(a, b, n) => k.f32ToF16(a, b, n, saturate)];
  const minifloat = FACTS[dtype].minifloat!;
  const { mantissaBits, bias } = minifloat;
  const { largest, infinity, nan } = specialCodes(minifloat);
  return [(a, b, n) => k.f32ToFp8(a, b, n, saturate, mantissaBits, bias, largest, infinity, nan)];
}

/** The codes of the largest finite value, of infinity (0 if there is none) and of a NaN (-1 if there is none). */
function specialCodes(
  { exponentBits, mantissaBits, specials }: Minifloat,
): { largest: number; infinity: number; nan: number } {
  const ones = 2 ** (exponentBits + mantissaBits) - 1;
  if (specials === "ones") return { largest: ones - 1, infinity: 0, nan: ones };
  if (specials !== "ieee") return { largest: ones, infinity: 0, nan: specials === "none" ? -1 : ones + 1 };
  const infinity = ones + 1 - 2 ** mantissaBits;
  return { largest: infinity - 1, infinity, nan: ones };
}

/** The value of one code of a type of at most eight bits. */
function valueOf(dtype: Dtype, code: number): number {
  const { kind, minifloat } = FACTS[dtype];
  if (kind === "bool") return Math.min(code, 1);
  if (!minifloat) return kind === "signed" && code > 127 ? code - 256 : code;
  const { exponentBits, mantissaBits, bias } = minifloat;
  const { largest, infinity, nan } = specialCodes(minifloat);
  const magnitude = code % 2 ** (exponentBits + mantissaBits);
  const sign = magnitude === code ? 1 : -1;
  if (code === nan || magnitude > largest) return magnitude === infinity && infinity > 0 ? sign * Infinity : NaN;
  const exponent = magnitude >> mantissaBits;
  const fraction = magnitude / 2 ** mantissaBits - exponent;
  // E8M0 has no mantissa, and so neither subnormals nor a zero.
  const subnormal = exponent === 0 && mantissaBits > 0;
  return sign * (subnormal ? fraction * 2 ** (1 - bias) : (1 + fraction) * 2 ** (exponent - bias));
}
