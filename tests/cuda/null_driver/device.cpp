// The card's properties, and the counts that tests read.
#include "state.h"
#include <cstdio>
#include <dlfcn.h>

API long null_count(const char* name) {
  LOCK;
  return state().counts[name];
}

// The generated stubs of matrix products and convolutions call this.
API int null_launch() {
  count("launches");
  return 0;
}

static int attribute(int which) {
  const bool datacenter = capability() == 80 || capability() == 90;
  switch (which) {
  case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
  case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X:
  case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y: return 1024;
  case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z: return 64;
  case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: return 2147483647;
  case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y:
  case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z: return 65535;
  case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return 32;
  case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK:
  case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR: return 65536;
  case CU_DEVICE_ATTRIBUTE_CLOCK_RATE: return 1980000;
  case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: return 2619000;
  case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: return 5120;
  case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: return 50 * MIB;
  case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return datacenter ? 132 : 128;
  case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return datacenter ? 2048 : 1536;
  case CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR: return 32;
  case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return capability() / 10;
  case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return capability() % 10;
  case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return 49152;
  case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return shared_memory();
  case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: return shared_memory() + 1024;
  case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
  case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: return 1;
  default: return 0;
  }
}

template <class Value> static cudaError_t answer(Value* place, Value value) {
  *place = value;
  return cudaSuccess;
}

// The runtime's interface, which torch's own kernels use.

API cudaError_t cudaGetDeviceCount(int* cards) { return answer<int>(cards, setting("NULL_CARDS", 1)); }
API cudaError_t cudaGetDevice(int* device) { return answer(device, current_device); }
API cudaError_t cudaSetDevice(int device) { return answer(&current_device, device); }
API cudaError_t cudaDriverGetVersion(int* version) { return answer(version, CUDA_VERSION); }
API cudaError_t cudaRuntimeGetVersion(int* version) { return answer(version, CUDA_VERSION); }
API cudaError_t cudaPeekAtLastError() { return last_error; }

API cudaError_t cudaGetLastError() {
  const cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

API cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  return answer(value, attribute(which));
}

API cudaError_t cudaGetDeviceProperties(cudaDeviceProp* card, int) {
  memset(card, 0, sizeof *card);
  snprintf(card->name, sizeof card->name, "Null sm_%d", capability());
  card->totalGlobalMem = card_bytes();
  card->major = capability() / 10;
  card->minor = capability() % 10;
  card->sharedMemPerBlock = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK);
  card->sharedMemPerBlockOptin = shared_memory();
  card->sharedMemPerMultiprocessor = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR);
  card->regsPerBlock = attribute(CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK);
  card->regsPerMultiprocessor = attribute(CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR);
  card->warpSize = attribute(CU_DEVICE_ATTRIBUTE_WARP_SIZE);
  card->maxThreadsPerBlock = attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK);
  for (int axis = 0; axis < 3; axis++) {
    card->maxThreadsDim[axis] = attribute(CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X + axis);
    card->maxGridSize[axis] = attribute(CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X + axis);
  }
  card->multiProcessorCount = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  card->maxThreadsPerMultiProcessor = attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR);
  card->maxBlocksPerMultiProcessor = attribute(CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR);
  card->l2CacheSize = attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE);
  card->memoryBusWidth = attribute(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH);
  card->unifiedAddressing = 1;
  return cudaSuccess;
}

static long succeed() { return 0; }

API cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                                 unsigned long long,
                                                 cudaDriverEntryPointQueryResult* result) {
  void* ours = dlsym(RTLD_DEFAULT, name);
  *function = ours ? ours : (void*)succeed;
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

// The driver's interface, which Triton and the expandable allocator use.

API CUresult cuDriverGetVersion(int* version) { return (CUresult)answer(version, CUDA_VERSION); }
API CUresult cuDeviceGet(CUdevice* device, int index) { return (CUresult)answer(device, index); }
API CUresult cuCtxGetDevice(CUdevice* device) { return (CUresult)answer(device, current_device); }
API CUresult cuCtxGetCurrent(CUcontext* context) { return (CUresult)answer(context, (CUcontext)8); }

API CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  return (CUresult)answer(value, attribute(which));
}

API CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) {
  *flags = 0;
  return (CUresult)answer(active, 1);
}

API CUresult cuGetErrorString(CUresult, const char** text) {
  return (CUresult)answer<const char*>(text, "the null driver refused a call");
}
