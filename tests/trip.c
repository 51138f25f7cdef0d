/* Preloaded by a test. Kills the process at, or fails, the Nth change to a name inside a folder called "set". */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int trips(const char *path) {
  static int steps;
  if (!strstr(path, "/set/") || ++steps != atoi(getenv("TRIP_STEP"))) return 0;
  fputs("tripped\n", stderr);
  if (strcmp(getenv("TRIP_HOW"), "kill") == 0) raise(SIGKILL);
  errno = EIO;
  return 1;
}

#define WRAP(name, path, parameters, arguments) \
  int name parameters { return trips(path) ? -1 : ((int (*) parameters)dlsym(RTLD_NEXT, #name)) arguments; }

WRAP(rename, to, (const char *from, const char *to), (from, to))
WRAP(renameat, to, (int a, const char *from, int b, const char *to), (a, from, b, to))
WRAP(link, to, (const char *from, const char *to), (from, to))
WRAP(linkat, to, (int a, const char *from, int b, const char *to, int flags), (a, from, b, to, flags))
WRAP(unlink, path, (const char *path), (path))
WRAP(unlinkat, path, (int folder, const char *path, int flags), (folder, path, flags))
