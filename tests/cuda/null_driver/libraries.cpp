// The calls into libraries whose answers torch reads. All others are generated stubs.
#include "state.h"
#include <cudnn.h>

static int create(void** handle) {
  *handle = new_handle<void*>();
  return 0;
}

API int cublasCreate_v2(void** handle) { return create(handle); }

// There is one algorithm, which needs no workspace.
API int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int,
                                       void* result, int* found) {
  memset(result, 0, 96);
  *found = 1;
  return 0;
}

// The UniPC sampler solves a small linear system.
API int cusolverDnSgetrf_bufferSize(void*, int, int, void*, int, int* workspace) {
  *workspace = 1;
  return 0;
}

API cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) { return (cudnnStatus_t)create((void**)handle); }

API cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type,
                                               cudnnBackendDescriptor_t* descriptor) {
  *descriptor = new_handle<cudnnBackendDescriptor_t>();
  if (type == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR) count("plans");
  return CUDNN_STATUS_SUCCESS;
}

// Any graph of operations has one engine, without notes, knobs or a workspace.
API cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t, cudnnBackendAttributeName_t name,
                                           cudnnBackendAttributeType_t type, int64_t room,
                                           int64_t* found, void* values) {
  const bool is_number = type == CUDNN_TYPE_INT64 || type == CUDNN_TYPE_INT32;
  const bool is_engine = name == CUDNN_ATTR_ENGINEHEUR_RESULTS || name == CUDNN_ATTR_ENGINECFG_ENGINE;
  if (found) *found = is_number || is_engine ? 1 : 0;
  if (is_number && room > 0) memset(values, 0, type == CUDNN_TYPE_INT64 ? 8 : 4);
  return CUDNN_STATUS_SUCCESS;
}

API int ncclGetUniqueId(void* id) {
  memset(id, 1, 128);
  return 0;
}

// A communicator's buffers lie outside torch's allocator. Their size here is a stand-in.
API int ncclCommInitRankConfig(void** communicator) {
  LOCK;
  state().used += 256 * MIB;
  count("communicators");
  return create(communicator);
}

API int ncclCommGetAsyncError(void*, int* error) {
  *error = 0;
  return 0;
}
