// The HIP stand-in: devices, peer access and error names.

#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "runtime.h"

namespace moeway::emulator {
namespace {

thread_local int current = 0;
thread_local hipError_t last_error = hipSuccess;
std::atomic<bool> peer_access[kNumDevices][kNumDevices];

bool exists(int device) { return device >= 0 && device < kNumDevices; }

template <class T>
hipError_t answer(T* result, T value) {
  if (!result) return refuse(hipErrorInvalidValue);
  *result = value;
  return hipSuccess;
}

}  // namespace

int current_device() { return current; }
bool has_peer_access(int device, int peer) { return device == peer || peer_access[device][peer]; }
hipError_t refuse(hipError_t error) { return last_error = error; }

// Tells moeway that this library is not a GPU's, and that the host can address all its memory.
HIP_API int moeway_is_emulator() { return 1; }

HIP_API hipError_t hipRuntimeGetVersion(int* version) { return answer(version, 70'100'000); }
HIP_API hipError_t hipGetDeviceCount(int* count) { return answer(count, kNumDevices); }
HIP_API hipError_t hipGetDevice(int* device) { return answer(device, current); }
HIP_API hipError_t hipGetLastError() { return std::exchange(last_error, hipSuccess); }

HIP_API hipError_t hipSetDevice(int device) {
  if (!exists(device)) return refuse(hipErrorInvalidDevice);
  current = device;
  return hipSuccess;
}

HIP_API hipError_t hipDeviceGetName(char* name, int size, int device) {
  if (!exists(device)) return refuse(hipErrorInvalidDevice);
  if (!name || size <= 0) return refuse(hipErrorInvalidValue);
  std::snprintf(name, size, "emulator on the CPU");
  return hipSuccess;
}

// Each process has GPUs of its own, unless MOEWAY_EMULATOR_SHARED is set.
HIP_API hipError_t hipDeviceGetPCIBusId(char* id, int size, int device) {
  if (!exists(device)) return refuse(hipErrorInvalidDevice);
  if (!id || size <= 0) return refuse(hipErrorInvalidValue);
  const int domain = std::getenv("MOEWAY_EMULATOR_SHARED") ? 0 : getpid();
  std::snprintf(id, size, "%04x:%02x:00.0", domain, device);
  return hipSuccess;
}

HIP_API hipError_t hipDeviceGetAttribute(int* value, unsigned attribute, int device) {
  constexpr unsigned kMultiprocessorCount = 63, kWarpSize = 87, kWallClockRate = 10017;
  if (!exists(device)) return refuse(hipErrorInvalidDevice);
  if (attribute == kMultiprocessorCount) return answer<int>(value, kComputeUnits);
  if (attribute == kWarpSize) return answer<int>(value, kLanes);
  if (attribute == kWallClockRate) return answer(value, kClockKilohertz);
  return refuse(hipErrorInvalidValue);
}

HIP_API hipError_t hipDeviceCanAccessPeer(int* can, int device, int peer) {
  if (!exists(device) || !exists(peer)) return refuse(hipErrorInvalidDevice);
  return answer<int>(can, device != peer);
}

HIP_API hipError_t hipDeviceEnablePeerAccess(int peer, unsigned flags) {
  if (flags != 0) return refuse(hipErrorInvalidValue);
  if (!exists(peer) || peer == current) return refuse(hipErrorInvalidDevice);
  if (peer_access[current][peer].exchange(true)) return refuse(hipErrorPeerAccessAlreadyEnabled);
  return hipSuccess;
}

HIP_API const char* hipGetErrorName(hipError_t error) {
#define NAME(code) \
  case code:       \
    return #code
  switch (error) {
    NAME(hipSuccess);
    NAME(hipErrorInvalidValue);
    NAME(hipErrorOutOfMemory);
    NAME(hipErrorInvalidConfiguration);
    NAME(hipErrorInvalidDevicePointer);
    NAME(hipErrorInvalidMemcpyDirection);
    NAME(hipErrorInvalidDevice);
    NAME(hipErrorInvalidImage);
    NAME(hipErrorInvalidContext);
    NAME(hipErrorNoBinaryForGpu);
    NAME(hipErrorInvalidHandle);
    NAME(hipErrorNotFound);
    NAME(hipErrorIllegalAddress);
    NAME(hipErrorPeerAccessAlreadyEnabled);
    NAME(hipErrorLaunchFailure);
    NAME(hipErrorStreamCaptureUnsupported);
  }
#undef NAME
  return "hipErrorUnknown";
}

}  // namespace moeway::emulator
