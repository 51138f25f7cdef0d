/* A strict stand-in for libcuda.so.1, for tests only. NVIDIA's cuda.h names its symbols and checks their signatures.
 *
 * An asynchronous copy happens only when something waits for it, so a slab that is reused early corrupts the result.
 * Any misuse ends the process with a message. Device addresses are not host addresses, so touching one crashes.
 *
 *   STAND_IN_DEVICES  how many devices there are (2)      STAND_IN_BYTES    the memory of each (1 GiB)
 *   STAND_IN_CORRUPT  flips a bit of every copy           standInFail(...)  makes the nth call from now fail
 *   STAND_IN_BUSY     a device that gives no context      STAND_IN_NO_PINS  host memory cannot be registered */
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define MAX 256
#define REQUIRE(fine) ((fine) ? (void)0 : (fprintf(stderr, "stand-in: %s: %s\n", __func__, #fine), exit(70)))
#define STARTED() REQUIRE(started); if (countdown > 0 && --countdown == 0) return failure
#define IN_CONTEXT() REQUIRE(depth > 0 && current()->holds > 0); STARTED()

typedef struct { CUdeviceptr start; size_t length; char *bytes; CUcontext context; } Range;
typedef struct { char *to; const char *from; size_t length; } Copy;
struct CUctx_st { int holds; size_t used; };
struct CUstream_st { CUcontext context; Copy copies[MAX]; long queued, done; };
struct CUevent_st { CUcontext context; CUstream stream; long mark; };

static struct CUctx_st contexts[8];
static Range allocations[MAX], pins[MAX];
static CUstream streams[MAX];
static CUdeviceptr nextAddress = 0x7f0000000000 + (1ull << 48);
static long countdown, live, mostPinned, copies, allocated, registered;
static CUresult failure;
static int started;
static __thread CUcontext stack[8];
static __thread int depth;

static CUcontext current(void) { return stack[depth - 1]; }
static long setting(const char *name, long otherwise) { return getenv(name) ? atol(getenv(name)) : otherwise; }
static long deviceCount(void) { return setting("STAND_IN_DEVICES", 2); }
static size_t deviceBytes(void) { return setting("STAND_IN_BYTES", 1 << 30); }

static Range *find(Range *ranges, CUdeviceptr start, size_t length) {
  for (Range *range = ranges; range < ranges + MAX; range++) {
    int holds = start >= range->start && start + length <= range->start + range->length;
    if (range->length > 0 && holds && range->context == current()) return range;
  }
  return 0;
}

static void add(Range *ranges, Range range) {
  int i = 0;
  while (ranges[i].length > 0) REQUIRE(++i < MAX);
  ranges[i] = range, live++;
}

static char *onDevice(CUdeviceptr start, size_t length) {
  Range *range = find(allocations, start, length);
  REQUIRE(range && length > 0);
  return range->bytes + (start - range->start);
}

static void runUntil(CUstream stream, long mark) {
  for (; stream->done < mark; stream->done++) {
    Copy copy = stream->copies[stream->done % MAX];
    memcpy(copy.to, copy.from, copy.length);
    if (getenv("STAND_IN_CORRUPT")) copy.to[0] ^= 1;
  }
}

static void release(Range *range) {
  for (int i = 0; i < MAX; i++) {
    for (long n = streams[i] ? streams[i]->done : 0; streams[i] && n < streams[i]->queued; n++) {
      Copy copy = streams[i]->copies[n % MAX];
      REQUIRE((size_t)(copy.to - range->bytes) >= range->length && (size_t)(copy.from - range->bytes) >= range->length);
    }
  }
  range->length = 0, live--;
}

/* For the tests. Calls that give something back never fail, since nothing could be done about that. */
void standInFail(int nth, int status) { countdown = nth, failure = status; }
int standInCountdown(void) { return countdown; }
int standInLive(void) { return live + depth; }
int standInMostPinnedMiB(void) { return mostPinned >> 20; }
int standInCopies(void) { return copies; }
int standInAllocations(void) { return allocated; }
int standInRegistrations(void) { return registered; }

__attribute__((destructor)) static void reportLeaks(void) {
  if (standInLive() != 0) fprintf(stderr, "stand-in: %d leaked\n", standInLive());
}

CUresult cuInit(unsigned flags) {
  REQUIRE(flags == 0);
  return (started = deviceCount() > 0) ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuGetErrorName(CUresult status, const char **name) {
#define NAME(constant) if (status == constant) return *name = #constant, CUDA_SUCCESS
  NAME(CUDA_ERROR_NO_DEVICE);
  NAME(CUDA_ERROR_OUT_OF_MEMORY);
  NAME(CUDA_ERROR_ILLEGAL_ADDRESS);
  return *name = 0, CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGetCount(int *count) {
  STARTED();
  return *count = deviceCount(), CUDA_SUCCESS;
}

/* A handle is not its ordinal here, so that mixing them up shows. */
CUresult cuDeviceGet(CUdevice *device, int ordinal) {
  STARTED();
  REQUIRE(ordinal >= 0 && ordinal < deviceCount());
  return *device = 100 + ordinal, CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int length, CUdevice device) {
  STARTED();
  return snprintf(name, length, "Stand-in %d", device - 100), CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t *totalBytes, CUdevice device) {
  STARTED();
  REQUIRE(device >= 100 && device < 100 + deviceCount());
  return *totalBytes = deviceBytes(), CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  STARTED();
  REQUIRE(device >= 100 && device < 100 + deviceCount());
  if (device - 100 == setting("STAND_IN_BUSY", -1)) return CUDA_ERROR_OUT_OF_MEMORY;
  return (*context = contexts + device - 100)->holds++, live++, CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  CUcontext context = contexts + device - 100;
  REQUIRE(device >= 100 && context->holds > 0 && (context->holds > 1 || context->used == 0));
  return context->holds--, live--, CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  REQUIRE(context->holds > 0 && depth < 8);
  return stack[depth++] = context, CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
  REQUIRE(depth > 0);
  return *context = stack[--depth], CUDA_SUCCESS;
}

CUresult cuCtxSynchronize(void) {
  IN_CONTEXT();
  for (int i = 0; i < MAX; i++) {
    if (streams[i] && streams[i]->context == current()) runUntil(streams[i], streams[i]->queued);
  }
  return CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t *freeBytes, size_t *totalBytes) {
  IN_CONTEXT();
  return *totalBytes = deviceBytes(), *freeBytes = deviceBytes() - current()->used, CUDA_SUCCESS;
}

/* Zeroed, and in huge pages: with small ones, the tests spend most of their time in page faults. */
static void *deviceMemory(size_t length) {
  char *bytes = calloc(length, 1);
  size_t intoPage = (size_t)bytes % 4096;
  madvise(bytes - intoPage, length + intoPage, MADV_HUGEPAGE);
  return bytes;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t length) {
  IN_CONTEXT();
  REQUIRE(length > 0);
  if (current()->used + length > deviceBytes()) return CUDA_ERROR_OUT_OF_MEMORY;
  add(allocations, (Range){*address = nextAddress, length, deviceMemory(length), current()});
  nextAddress += (length / 256 + 2) * 256, current()->used += length, allocated++;
  return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
  Range *range = depth > 0 ? find(allocations, address, 1) : 0;
  REQUIRE(range && range->start == address);
  current()->used -= range->length;
  return release(range), free(range->bytes), CUDA_SUCCESS;
}

CUresult cuMemHostRegister(void *bytes, size_t length, unsigned flags) {
  IN_CONTEXT();
  REQUIRE(flags == 0 && (size_t)bytes % 4096 == 0 && !find(pins, (CUdeviceptr)bytes, 1));
  if (getenv("STAND_IN_NO_PINS")) return CUDA_ERROR_NOT_SUPPORTED;
  add(pins, (Range){(CUdeviceptr)bytes, length, bytes, current()});
  long pinned = 0;
  for (int i = 0; i < MAX; i++) pinned += pins[i].length;
  if (pinned > mostPinned) mostPinned = pinned;
  return registered++, CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void *bytes) {
  Range *range = depth > 0 ? find(pins, (CUdeviceptr)bytes, 1) : 0;
  REQUIRE(range && range->bytes == bytes);
  (void)*(volatile char *)bytes; /* Crashes if the memory was unmapped while it was pinned. */
  return release(range), CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t length, CUstream stream) {
  IN_CONTEXT();
  REQUIRE(stream && stream->context == current() && stream->queued - stream->done < MAX);
  REQUIRE(getenv("STAND_IN_NO_PINS") || find(pins, (CUdeviceptr)from, length));
  stream->copies[stream->queued++ % MAX] = (Copy){onDevice(to, length), from, length};
  return copies++, CUDA_SUCCESS;
}

/* As with a non-blocking stream on the real driver, this does not wait for the copies. */
CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t length) {
  IN_CONTEXT();
  return memcpy(to, onDevice(from, length), length), CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
  IN_CONTEXT();
  REQUIRE(flags == CU_STREAM_NON_BLOCKING);
  int i = 0;
  while (streams[i]) REQUIRE(++i < MAX);
  (*stream = streams[i] = calloc(1, sizeof **stream))->context = current();
  return live++, CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
  IN_CONTEXT();
  REQUIRE(stream->context == current());
  return runUntil(stream, stream->queued), CUDA_SUCCESS;
}

/* Handles are never freed, so that a use after their end is caught. */
CUresult cuStreamDestroy(CUstream stream) {
  REQUIRE(depth > 0 && stream->context == current() && stream->done == stream->queued);
  for (int i = 0; i < MAX; i++) if (streams[i] == stream) streams[i] = 0;
  return stream->context = 0, live--, CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
  IN_CONTEXT();
  REQUIRE(flags == CU_EVENT_DISABLE_TIMING);
  return (*event = calloc(1, sizeof **event))->context = current(), live++, CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  IN_CONTEXT();
  REQUIRE(event->context == current() && stream->context == current());
  return event->stream = stream, event->mark = stream->queued, CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
  IN_CONTEXT();
  REQUIRE(event->context == current());
  return event->stream && event->stream->done < event->mark ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
}

CUresult cuEventSynchronize(CUevent event) {
  IN_CONTEXT();
  REQUIRE(event->context == current());
  if (event->stream) runUntil(event->stream, event->mark);
  return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
  REQUIRE(depth > 0 && event->context == current());
  return event->context = 0, live--, CUDA_SUCCESS;
}

/* What examples/gpu_kernel.ts calls. Its one kernel, row_sums(matrix, sums, rows, columns), is played here in C. */
CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  IN_CONTEXT();
  REQUIRE(strstr(image, ".entry row_sums"));
  return *module = (CUmodule)current(), live++, CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  REQUIRE(module == (CUmodule)current() && strcmp(name, "row_sums") == 0);
  return *function = (CUfunction)module, CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
  REQUIRE(module == (CUmodule)current());
  return live--, CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned gridX, unsigned gridY, unsigned gridZ, unsigned blockX,
                        unsigned blockY, unsigned blockZ, unsigned sharedBytes, CUstream stream, void **parameters,
                        void **extra) {
  IN_CONTEXT();
  size_t rows = *(unsigned *)parameters[2], columns = *(unsigned *)parameters[3];
  REQUIRE(function == (CUfunction)current() && gridX * blockX >= rows && gridY * gridZ * blockY * blockZ == 1);
  REQUIRE(!sharedBytes && !stream && !extra);
  float *matrix = (float *)onDevice(*(CUdeviceptr *)parameters[0], 4 * rows * columns);
  float *sums = (float *)onDevice(*(CUdeviceptr *)parameters[1], 4 * rows);
  for (size_t i = 0; i < rows * columns; i++) sums[i / columns] = (i % columns ? sums[i / columns] : 0) + matrix[i];
  return CUDA_SUCCESS;
}
