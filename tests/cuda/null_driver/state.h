// What the parts of the null driver share: the card that it claims to be, and its bookkeeping.
#pragma once
#include <cstdlib>
#include <cstring>
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <map>
#include <mutex>
#include <string>

#define API extern "C"
#define LOCK std::lock_guard<std::recursive_mutex> guard(state().mutex)

constexpr size_t MIB = 1 << 20;

inline long setting(const char* name, long otherwise) {
  const char* value = getenv(name);
  return value ? atol(value) : otherwise;
}

// The compute capability, as in 89 for sm_89.
inline int capability() { return setting("NULL_SM", 90); }

// The most shared memory that one block of threads can ask for.
inline int shared_memory() {
  switch (capability()) {
  case 75: return 65536;
  case 80: return 166912;
  case 90:
  case 100: return 232448;
  default: return 101376;
  }
}

inline size_t card_bytes() { return setting("NULL_MIB", 81079) * MIB; }

using Allocations = std::map<const char*, size_t>;

struct State {
  std::recursive_mutex mutex;
  std::map<std::string, long> counts;
  Allocations on_device, pinned;
  size_t used = 450 * MIB;  // A real context takes about this much.
  size_t last_handle = 0x1000;
  std::map<void*, unsigned long long> capturing_streams, captured_events;
};

// It is never destroyed, since libraries still call the driver while the process exits.
inline State& state() {
  static State* shared = new State;
  return *shared;
}

inline thread_local int current_device = 0;
inline thread_local cudaError_t last_error = cudaSuccess;

inline void count(const char* name, long amount = 1) {
  LOCK;
  state().counts[name] += amount;
}

template <class Handle> Handle new_handle() {
  LOCK;
  return (Handle)(state().last_handle += 64);
}
