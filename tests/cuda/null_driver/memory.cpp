// Allocations are address space whose pages are never touched, so a card of 80 GB takes no RAM.
#include "state.h"
#include <sys/mman.h>

constexpr size_t GRANULE = 2 * MIB;

static char* address_space(size_t bytes) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  return (char*)mmap(nullptr, bytes ? bytes : 1, PROT_READ | PROT_WRITE, flags, -1, 0);
}

static bool holds(const Allocations& allocations, const void* pointer) {
  LOCK;
  auto after = allocations.upper_bound((const char*)pointer);
  if (after == allocations.begin()) return false;
  auto [start, bytes] = *--after;
  return pointer < start + bytes;
}

// Returns the size of what it freed.
static size_t release(Allocations& allocations, void* pointer) {
  auto found = allocations.extract((const char*)pointer);
  if (!found) return 0;
  munmap(pointer, found.mapped());
  return found.mapped();
}

static bool take(size_t bytes) {
  if (state().used + bytes > card_bytes()) return false;
  state().used += bytes;
  return true;
}

API cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *total = card_bytes();
  *free = card_bytes() - state().used;
  return cudaSuccess;
}

API cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  LOCK;
  if (!take(bytes)) return last_error = cudaErrorMemoryAllocation;
  *pointer = address_space(bytes);
  state().on_device[(char*)*pointer] = bytes;
  return cudaSuccess;
}

API cudaError_t cudaFree(void* pointer) {
  LOCK;
  state().used -= release(state().on_device, pointer);
  return cudaSuccess;
}

API cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) {
  LOCK;
  *pointer = address_space(bytes);
  state().pinned[(char*)*pointer] = bytes;
  return cudaSuccess;
}

API cudaError_t cudaFreeHost(void* pointer) {
  LOCK;
  release(state().pinned, pointer);
  return cudaSuccess;
}

API cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  memset(attributes, 0, sizeof *attributes);
  if (holds(state().on_device, pointer)) attributes->type = cudaMemoryTypeDevice;
  if (holds(state().pinned, pointer)) attributes->type = cudaMemoryTypeHost;
  attributes->device = current_device;
  return cudaSuccess;
}

// The host reads zeros, but a single byte reads as one, so that "is it finite?" says yes. Large
// pinned targets are offloaded activations, which only go back to the card, and stay untouched.
API cudaError_t cudaMemcpyAsync(void* target, const void*, size_t bytes, cudaMemcpyKind kind,
                                cudaStream_t) {
  if (kind != cudaMemcpyDeviceToHost) return cudaSuccess;
  if (bytes < MIB || !holds(state().pinned, target)) memset(target, bytes == 1 ? 1 : 0, bytes);
  return cudaSuccess;
}

API cudaError_t cudaMemcpy(void* target, const void* source, size_t bytes, cudaMemcpyKind kind) {
  count("syncs");
  return cudaMemcpyAsync(target, source, bytes, kind, nullptr);
}

// Triton asks these about each of a kernel's pointers, and so refuses a tensor of the host.

API CUresult cuPointerGetAttribute(void* value, CUpointer_attribute, CUdeviceptr pointer) {
  if (!holds(state().on_device, (void*)pointer) && !holds(state().pinned, (void*)pointer))
    return CUDA_ERROR_INVALID_VALUE;
  *(CUdeviceptr*)value = pointer;
  return CUDA_SUCCESS;
}

API CUresult cuPointerGetAttributes(unsigned length, CUpointer_attribute* which, void** values,
                                    CUdeviceptr pointer) {
  for (unsigned index = 0; index < length; index++) {
    if (which[index] == CU_POINTER_ATTRIBUTE_DEVICE_POINTER) *(CUdeviceptr*)values[index] = pointer;
    if (which[index] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) *(unsigned*)values[index] = CU_MEMORYTYPE_DEVICE;
  }
  return CUDA_SUCCESS;
}

// Expandable segments reserve addresses first, and back them with memory a piece at a time.

API CUresult cuMemGetAllocationGranularity(size_t* bytes, const CUmemAllocationProp*,
                                           CUmemAllocationGranularity_flags) {
  *bytes = GRANULE;
  return CUDA_SUCCESS;
}

API CUresult cuMemAddressReserve(CUdeviceptr* pointer, size_t bytes, size_t, CUdeviceptr,
                                 unsigned long long) {
  LOCK;
  char* start = address_space(bytes + GRANULE);
  start += -(size_t)start % GRANULE;
  state().on_device[start] = bytes;
  *pointer = (CUdeviceptr)start;
  return CUDA_SUCCESS;
}

API CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t bytes,
                         const CUmemAllocationProp*, unsigned long long) {
  LOCK;
  if (!take(bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
  *handle = (CUmemGenericAllocationHandle) new size_t(bytes);
  return CUDA_SUCCESS;
}

API CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  LOCK;
  state().used -= *(size_t*)handle;
  delete (size_t*)handle;
  return CUDA_SUCCESS;
}
