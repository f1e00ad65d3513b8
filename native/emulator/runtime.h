// What the parts of the HIP stand-in share. The names and numbers are those of HIP 7.
#pragma once

#include <moeway/hardware.h>

#include <cstddef>
#include <functional>

#define HIP_API extern "C" __attribute__((visibility("default")))

enum hipError_t : unsigned {
  hipSuccess = 0,
  hipErrorInvalidValue = 1,
  hipErrorOutOfMemory = 2,
  hipErrorInvalidConfiguration = 9,
  hipErrorInvalidDevicePointer = 17,
  hipErrorInvalidMemcpyDirection = 21,
  hipErrorInvalidDevice = 101,
  hipErrorInvalidImage = 200,
  hipErrorInvalidContext = 201,
  hipErrorNoBinaryForGpu = 209,
  hipErrorInvalidHandle = 400,
  hipErrorNotFound = 500,
  hipErrorIllegalAddress = 700,
  hipErrorPeerAccessAlreadyEnabled = 704,
  hipErrorLaunchFailure = 719,
  hipErrorStreamCaptureUnsupported = 900,
};

namespace moeway::emulator {

constexpr int kNumDevices = 128;
constexpr unsigned kComputeUnits = 3;
constexpr int kClockKilohertz = 100'000;

// device.cpp
int current_device();
bool has_peer_access(int device, int peer);
// Records `error` for hipGetLastError, and returns it.
hipError_t refuse(hipError_t error);

// memory.cpp
enum class Access {
  None,  // The device has not mapped the memory, or the range passes the end of its allocation.
  Cached,
  Coherent,  // Other GPUs and the host see its writes while a kernel runs, so it may hold flags.
  NotHips,   // HIP has not allocated it. It may be a buffer of XLA's, for example.
};
// How `device` may use the `size` bytes at `address`.
Access access_to(int device, const void* address, std::size_t size);
// The GPU whose memory holds an address, the offset in its allocation, and that allocation's size.
// Memory that HIP has not allocated has `kNoOwner`, and counts as that of the GPU which uses it.
struct Location {
  int owner;
  std::size_t offset, size;
};
constexpr int kNoOwner = -1, kTheHost = -2;
Location locate(const void* address);

// counts.cpp
void count_launch(int device);
void count_access(int device, simt::Traffic traffic, const void* address, std::size_t size);
// Adds what this thread's block has counted to the totals.
void flush_counts(int device);

// block.cpp
struct Launch {
  const simt::Kernel* kernel;
  const void* args;
  const void* module_global;
  int device;
  unsigned grid_blocks;
  unsigned block_threads;
  // For MOEWAY_EMULATOR_FAULTY: the kernel is told that its blocks are twice their real size, and
  // so leaves work undone.
  bool is_faulty;
};
// Runs one block to its end on the calling thread.
hipError_t run_block(const Launch& launch, unsigned block);

// stream.cpp
class Stream;
// Queues `work` on a stream of the current device. The first error stays with the stream.
hipError_t enqueue(Stream* stream, std::function<hipError_t(Stream&)> work);
// Runs the blocks of a launch, `kComputeUnits` of them at a time.
hipError_t run_grid(Stream& stream, const Launch& launch);
void drain_device(int device);

}  // namespace moeway::emulator
