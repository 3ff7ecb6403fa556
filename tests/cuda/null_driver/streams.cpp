// Streams, events and graph capture, with the errors that CUDA gives for a broken capture.
#include "state.h"

static bool is_capturing(void* stream) {
  LOCK;
  return state().capturing_streams.count(stream);
}

static cudaError_t wait_for_the_card() {
  LOCK;
  count("syncs");
  if (state().capturing_streams.empty()) return cudaSuccess;
  return last_error = cudaErrorStreamCaptureUnsupported;
}

API cudaError_t cudaDeviceSynchronize() { return wait_for_the_card(); }
API cudaError_t cudaStreamSynchronize(cudaStream_t) { return wait_for_the_card(); }
API cudaError_t cudaEventSynchronize(cudaEvent_t) { return wait_for_the_card(); }

API cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  *stream = new_handle<cudaStream_t>();
  return cudaSuccess;
}

API cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int) {
  return cudaStreamCreateWithFlags(stream, flags);
}

API cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

API cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  *event = new_handle<cudaEvent_t>();
  return cudaSuccess;
}

API cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }

// Inductor repeats a kernel until it has filled its time, so a long answer keeps tuning short.
API cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) {
  *milliseconds = 20;
  return cudaSuccess;
}

API cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  LOCK;
  state().captured_events.erase(event);
  if (is_capturing(stream)) state().captured_events[event] = state().capturing_streams[stream];
  return cudaSuccess;
}

API cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

// A stream that waits for a captured event joins the capture. The legacy stream cannot.
API cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  LOCK;
  if (!state().captured_events.count(event)) return cudaSuccess;
  if (!stream) return last_error = cudaErrorStreamCaptureImplicit;
  state().capturing_streams[stream] = state().captured_events[event];
  return cudaSuccess;
}

API cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  LOCK;
  count("captures");
  state().capturing_streams[stream] = new_handle<unsigned long long>();
  return cudaSuccess;
}

API cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  LOCK;
  *graph = (cudaGraph_t)state().capturing_streams[stream];
  state().capturing_streams.clear();
  state().captured_events.clear();
  return cudaSuccess;
}

API cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status = is_capturing(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

API cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                         unsigned long long* id, cudaGraph_t* graph,
                                         const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                         size_t* dependencies) {
  LOCK;
  if (is_capturing(stream) && id) *id = state().capturing_streams[stream];
  if (is_capturing(stream) && graph) *graph = (cudaGraph_t)state().capturing_streams[stream];
  if (dependencies) *dependencies = 0;
  return cudaStreamIsCapturing(stream, status);
}

API cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t*, size_t* nodes) {
  *nodes = 1;
  return cudaSuccess;
}

API cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* runnable, cudaGraph_t,
                                              unsigned long long) {
  *runnable = new_handle<cudaGraphExec_t>();
  return cudaSuccess;
}

API cudaError_t cudaGraphLaunch(cudaGraphExec_t, cudaStream_t) {
  count("launches");
  count("replays");
  return cudaSuccess;
}
