/* Answers the questions of `blocksieve doctor` as a driver for CUDA 11.4 with two made-up GPUs would. Runs nothing. */
#include <stddef.h>

/* NOLINTBEGIN(readability-identifier-naming, misc-use-internal-linkage): the names are the driver's. */
int cuInit(unsigned flags) { return (int)flags; }

int cuDriverGetVersion(int* version) {
  *version = 11040;
  return 0;
}

int cuDeviceGetCount(int* count) {
  *count = 2;
  return 0;
}

int cuDeviceGet(int* device, int index) {
  *device = index;
  return 0;
}

int cuDeviceGetName(char* name, int size, int device) {
  if (size < 2) return 1;
  name[0] = device ? 'B' : 'A';
  name[1] = 0;
  return 0;
}

int cuDeviceTotalMem_v2(size_t* bytes, int device) {
  *bytes = (size_t)(device ? 16 : 24) << 30;
  return 0;
}

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  if (attribute == 75) *value = device ? 7 : 8;
  if (attribute == 76) *value = device ? 5 : 6;
  if (attribute == 97) *value = (device ? 64 : 99) << 10;
  return 0;
}
/* NOLINTEND(readability-identifier-naming, misc-use-internal-linkage) */
