// A launch runs nothing. It is counted, and refused if the card could not run it.
#include "state.h"
#include <cstdio>

static bool launch(dim3 grid, dim3 block, size_t shared) {
  count("launches");
  const bool has_work = grid.x && grid.y && grid.z;
  const bool grid_fits = grid.x <= 2147483647u && grid.y <= 65535 && grid.z <= 65535;
  const bool block_fits = block.x * block.y * block.z <= 1024 && shared <= (size_t)shared_memory();
  if (has_work && grid_fits && block_fits) return true;
  fprintf(stderr, "The null driver refused a launch: grid %u x %u x %u, %zu bytes of shared memory.\n",
          grid.x, grid.y, grid.z, shared);
  return false;
}

// What nvcc's generated code calls.

static thread_local cudaLaunchConfig_t pushed;

API void** __cudaRegisterFatBinary(void*) { return (void**)calloc(1, 64); }

API unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  pushed = {grid, block, shared, stream};
  return 0;
}

API cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, cudaStream_t* stream) {
  *grid = pushed.gridDim;
  *block = pushed.blockDim;
  *shared = pushed.dynamicSmemBytes;
  *stream = pushed.stream;
  return cudaSuccess;
}

API cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  *kernel = function;
  return cudaSuccess;
}

API cudaError_t cudaLaunchKernel(const void*, dim3 grid, dim3 block, void**, size_t shared, cudaStream_t) {
  if (launch(grid, block, shared)) return cudaSuccess;
  return last_error = cudaErrorInvalidConfiguration;
}

API cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                                   size_t shared, cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared, stream);
}

API cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* how, const void* kernel, void** arguments) {
  return cudaLaunchKernel(kernel, how->gridDim, how->blockDim, arguments, how->dynamicSmemBytes, how->stream);
}

API cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  memset(attributes, 0, sizeof *attributes);
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  // torch ships no code for sm_89, which runs that of sm_86.
  attributes->binaryVersion = attributes->ptxVersion = capability() == 89 ? 86 : capability();
  return cudaSuccess;
}

API cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int,
                                                                       size_t, unsigned) {
  *blocks = 2;
  return cudaSuccess;
}

// What Triton calls.

API CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction, int, size_t) {
  *blocks = 2;
  return CUDA_SUCCESS;
}

API CUresult cuModuleLoad(CUmodule* module, const char*) {
  *module = new_handle<CUmodule>();
  return CUDA_SUCCESS;
}

API CUresult cuModuleLoadData(CUmodule* module, const void*) { return cuModuleLoad(module, ""); }

API CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char*) {
  *function = new_handle<CUfunction>();
  return CUDA_SUCCESS;
}

API CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
  *value = 0;
  if (which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) *value = 1024;
  if (which == CU_FUNC_ATTRIBUTE_NUM_REGS) *value = 32;
  return CUDA_SUCCESS;
}

API CUresult cuLaunchKernel(CUfunction, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                            unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared,
                            CUstream, void**, void**) {
  const bool ran = launch({grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared);
  return ran ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

API CUresult cuLaunchKernelEx(const CUlaunchConfig* how, CUfunction function, void** arguments, void** extra) {
  return cuLaunchKernel(function, how->gridDimX, how->gridDimY, how->gridDimZ, how->blockDimX, how->blockDimY,
                        how->blockDimZ, how->sharedMemBytes, how->hStream, arguments, extra);
}
