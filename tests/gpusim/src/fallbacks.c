/* Calls that are not modelled. build.sh lists those that PyTorch imports in fallbacks.inc. All are
   weak, so a definition in any other file replaces the one here. */

#include <stdio.h>

int gpusim_multiply(void* handle);

/* A matrix multiplication, which only takes time. */
#define MULTIPLIES(name) \
  __attribute__((weak)) int name(void* handle) { return gpusim_multiply(handle); }

/* Other arithmetic, which succeeds without being done. */
#define SUCCEEDS(name) \
  __attribute__((weak)) int name(void) { return 0; }

/* Anything else fails and says so, since pretending would hide a gap in the stand-in. */
#define FAILS(name, error)                                \
  __attribute__((weak)) int name(void) {                  \
    fputs("gpusim: " #name " is not modelled\n", stderr); \
    return error;                                         \
  }

#include "fallbacks.inc"
