// V8 rebuilds a vector that it knows to be constant at every use, which halves the speed of a loop. Adding a zero that
// it cannot see through makes it keep the vector in a register.

/** The host leaves these four bytes alone. */
const ZERO_ADDRESS: usize = 1020;

export function splat32(value: u32): v128 {
  return i32x4.splat(value + load<u32>(ZERO_ADDRESS));
}

export function splat16(value: u32): v128 {
  return splat32(value * 0x10001);
}
