/** Like `Promise.all`, but it fails only once all have settled, so that none still writes to the caller's memory. */
export async function settleAll(promises: Iterable<Promise<unknown>>): Promise<void> {
  for (const result of await Promise.allSettled(promises)) if (result.status === "rejected") throw result.reason;
}
