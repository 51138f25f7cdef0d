/* What the machine can do, with no format in the way: limit MODE PATH BYTES. It speaks the contenders' protocol.
 *   prime   touches memory and exits: a virtual machine is slow on memory that it has not used lately
 *   copy    copies from a mapping of a warm file into fresh huge pages, on all cores
 *   double  the same, casting BF16 to F32; halve casts F32 to BF16, and neither checks a value
 *   gather  the same, taking a quarter of every 4,096 bytes
 *   read    reads the disk past the page cache, 8 at a time, into buffers that it reuses
 *   write   writes the disk past the page cache, 4 at a time, and syncs */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

static const long CHUNK = 8 << 20;
static long total, next;
static char mode, *source, *target;
static int fd;

static void require(int fine, const char *what) {
  if (!fine) perror(what), exit(1);
}

static char *huge(long bytes) {
  char *memory = mmap(0, bytes + CHUNK, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  require(memory != MAP_FAILED, "mmap");
  madvise(memory, bytes + CHUNK, MADV_HUGEPAGE);
  return memory;
}

static void widen(const uint16_t *restrict from, uint32_t *restrict to, long count) {
  for (long i = 0; i < count; i++) to[i] = (uint32_t)from[i] << 16;
}

static void narrow(const uint32_t *restrict from, uint16_t *restrict to, long count) {
  for (long i = 0; i < count; i++) to[i] = (from[i] + 0x7fff + (from[i] >> 16 & 1)) >> 16;
}

static void *work(void *buffer) {
  for (long at; (at = __sync_fetch_and_add(&next, CHUNK)) < total;) {
    long length = total - at < CHUNK ? total - at : CHUNK;
    if (mode == 'p') memset(target + at, 1, length);
    if (mode == 'c') memcpy(target + at, source + at, length);
    if (mode == 'd') widen((void *)(source + at), (void *)(target + at * 2), length / 2);
    if (mode == 'h') narrow((void *)(source + at), (void *)(target + at / 2), length / 4);
    if (mode == 'g') for (long i = at; i + 1024 <= at + length; i += 4096) memcpy(target + i / 4, source + i, 1024);
    if (mode == 'r') require(pread(fd, buffer, CHUNK, at) > 0, "pread");
    if (mode == 'w') require(pwrite(fd, buffer, CHUNK, at) == CHUNK, "pwrite");
  }
  return 0;
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1e3 + time.tv_nsec / 1e6;
}

int main(int count, char **args) {
  require(count == 4, "usage");
  mode = args[1][0], total = atol(args[3]);
  int threads = mode == 'r' ? 8 : mode == 'w' ? 4 : sysconf(_SC_NPROCESSORS_ONLN);
  char *buffers = huge(threads * CHUNK);
  if (mode == 'r' || mode == 'w') for (long i = 0; i < threads * CHUNK / 4; i++) ((int *)buffers)[i] = rand();
  if (mode != 'p') puts("{}"), fflush(stdout), getchar();

  double start = now();
  if (mode != 'p') fd = open(args[2], mode == 'w' ? O_WRONLY | O_CREAT | O_DIRECT : mode == 'r' ? O_DIRECT : 0, 0644);
  require(fd >= 0, args[2]);
  if (mode == 'w') fallocate(fd, 0, 0, total);
  if (strchr("cdhg", mode)) source = mmap(0, total, PROT_READ, MAP_PRIVATE, fd, 0);
  if (strchr("pcdhg", mode)) target = huge(mode == 'd' ? total * 2 : total);
  pthread_t ids[threads];
  for (int i = 0; i < threads; i++) pthread_create(&ids[i], 0, work, buffers + i * CHUNK);
  for (int i = 0; i < threads; i++) pthread_join(ids[i], 0);
  if (mode == 'w') require(fsync(fd) == 0, "fsync");
  printf("{\"ms\":%f}\n", now() - start);
}
