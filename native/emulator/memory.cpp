// The HIP stand-in: device memory, pinned host memory, IPC handles and copies.
//
// Device memory is a memfd, which another process opens through /proc. An inaccessible page lies on
// each side of an allocation, and fresh memory starts with rubbish, as a GPU's does.

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <optional>
#include <string>

#include "runtime.h"
#include "sanitizers.h"

// The mutex below must not order the kernels that take it, or it would hide their races.
MOEWAY_IF_TSAN(extern "C" void AnnotateIgnoreSyncBegin(const char*, int);
               extern "C" void AnnotateIgnoreSyncEnd(const char*, int);
               extern "C" void AnnotateIgnoreReadsBegin(const char*, int);
               extern "C" void AnnotateIgnoreReadsEnd(const char*, int);)

namespace moeway::emulator {
namespace {

constexpr std::size_t kPage = 4096, kRubbishBytes = 1 << 20;

enum class Kind { Device, Imported, Host };

struct Allocation {
  Kind kind;
  int device;
  bool coherent;
  std::size_t size;
  int file;
};

struct Registry {
  std::mutex mutex;
  std::map<const char*, Allocation> by_start;
};

// Never destroyed: kernels may still run while the process exits.
Registry& registry = *new Registry;

std::size_t whole_pages(std::size_t size) { return (size + kPage - 1) / kPage * kPage; }

// The allocation that holds `address`, and its start.
std::optional<std::pair<const char*, Allocation>> find(const void* address) {
  const char* at = static_cast<const char*>(address);
  std::optional<std::pair<const char*, Allocation>> found;
  MOEWAY_IF_TSAN(AnnotateIgnoreSyncBegin(__FILE__, __LINE__);
                 AnnotateIgnoreReadsBegin(__FILE__, __LINE__));
  {
    const std::lock_guard lock(registry.mutex);
    auto entry = registry.by_start.upper_bound(at);
    if (entry != registry.by_start.begin() && (--entry, at < entry->first + entry->second.size)) {
      found = *entry;
    }
  }
  MOEWAY_IF_TSAN(AnnotateIgnoreReadsEnd(__FILE__, __LINE__);
                 AnnotateIgnoreSyncEnd(__FILE__, __LINE__));
  return found;
}

// Maps the allocation's file, which it takes over, between two guard pages.
hipError_t map(void** result, const Allocation& allocation) {
  const std::size_t size = whole_pages(allocation.size);
  void* guarded = mmap(nullptr, size + 2 * kPage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  char* start = static_cast<char*>(guarded) + kPage;
  if (guarded == MAP_FAILED || mmap(start, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED,
                                    allocation.file, 0) == MAP_FAILED) {
    if (guarded != MAP_FAILED) munmap(guarded, size + 2 * kPage);
    close(allocation.file);
    return refuse(hipErrorOutOfMemory);
  }
  // The addresses may have held the lanes' stacks, which leave AddressSanitizer's poison behind.
  sanitizers::allow(start, size);
  sanitizers::forbid(start + allocation.size, size - allocation.size);
  const std::lock_guard lock(registry.mutex);
  registry.by_start[start] = allocation;
  *result = start;
  return hipSuccess;
}

hipError_t allocate(void** result, std::size_t size, Kind kind, bool coherent) {
  constexpr std::size_t kDeviceBytes = std::size_t(192) << 30;
  if (!result) return refuse(hipErrorInvalidValue);
  *result = nullptr;
  if (size == 0) return hipSuccess;
  if (size > kDeviceBytes) return refuse(hipErrorOutOfMemory);
  const int file = memfd_create("moeway-emulator", MFD_CLOEXEC);
  if (file < 0) return refuse(hipErrorOutOfMemory);
  if (ftruncate(file, whole_pages(size)) != 0) {
    close(file);
    return refuse(hipErrorOutOfMemory);
  }
  if (const hipError_t error = map(result, {kind, current_device(), coherent, size, file})) {
    return error;
  }
  std::memset(*result, 0xa5, std::min(size, kRubbishBytes));
  return hipSuccess;
}

hipError_t release(void* address, Kind kind, hipError_t if_unknown) {
  const auto found = find(address);
  if (!found || found->first != address || found->second.kind != kind) return refuse(if_unknown);
  const Allocation& allocation = found->second;
  drain_device(allocation.device);
  {
    const std::lock_guard lock(registry.mutex);
    registry.by_start.erase(found->first);
  }
  const std::size_t size = whole_pages(allocation.size);
  sanitizers::allow(found->first + allocation.size, size - allocation.size);
  munmap(static_cast<char*>(address) - kPage, size + 2 * kPage);
  close(allocation.file);
  return hipSuccess;
}

// A memset. It zeroes a large range by giving its pages back, so that a large heap costs no memory.
void fill(char* start, int value, std::size_t size) {
  const std::size_t whole = size / kPage * kPage;
  const bool hollowed =
      value == 0 && size > kRubbishBytes && find(start) && madvise(start, whole, MADV_REMOVE) == 0;
  std::memset(start + (hollowed ? whole : 0), value, size - (hollowed ? whole : 0));
}

// XLA's CPU buffers stand for device memory, so memory that HIP has not allocated is accepted too.
bool is_usable(const void* address, std::size_t size) {
  return size == 0 || (address && access_to(current_device(), address, size) != Access::None);
}

// What the bytes of an IPC handle hold.
struct Handle {
  pid_t process;
  int file;
  ino_t inode;
  std::size_t size;
  bool coherent;
};

}  // namespace

Access access_to(int device, const void* address, std::size_t size) {
  const auto found = find(address);
  if (!found) return Access::NotHips;
  const auto& [start, allocation] = *found;
  const bool mapped = allocation.kind == Kind::Device
                          ? has_peer_access(device, allocation.device)
                          : allocation.kind == Kind::Host || allocation.device == device;
  const std::size_t room = start + allocation.size - static_cast<const char*>(address);
  if (!mapped || size > room) return Access::None;
  return allocation.coherent ? Access::Coherent : Access::Cached;
}

Location locate(const void* address) {
  const auto found = find(address);
  if (!found) return {kNoOwner, 0, 0};
  const auto& [start, allocation] = *found;
  return {allocation.kind == Kind::Host ? kTheHost : allocation.device,
          std::size_t(static_cast<const char*>(address) - start), allocation.size};
}

struct hipIpcMemHandle_t {
  char reserved[64];
};

HIP_API hipError_t hipExtMallocWithFlags(void** result, std::size_t size, unsigned flags) {
  constexpr unsigned kDefault = 0, kFinegrained = 1, kUncached = 3;
  if (flags != kDefault && flags != kFinegrained && flags != kUncached) {
    return refuse(hipErrorInvalidValue);
  }
  return allocate(result, size, Kind::Device, flags != kDefault);
}

HIP_API hipError_t hipFree(void* address) {
  return address ? release(address, Kind::Device, hipErrorInvalidDevicePointer) : hipSuccess;
}

HIP_API hipError_t hipHostMalloc(void** result, std::size_t size, unsigned flags) {
  constexpr unsigned kPortable = 1, kMapped = 2, kCoherent = 1u << 30, kNonCoherent = 1u << 31;
  const bool contradicts = (flags & kCoherent) && (flags & kNonCoherent);
  if (contradicts || (flags & ~(kPortable | kMapped | kCoherent | kNonCoherent))) {
    return refuse(hipErrorInvalidValue);
  }
  return allocate(result, size, Kind::Host, flags & kCoherent);
}

HIP_API hipError_t hipHostGetDevicePointer(void** result, void* address, unsigned flags) {
  const auto found = find(address);
  if (!result || flags != 0 || !found || found->second.kind != Kind::Host) {
    return refuse(hipErrorInvalidValue);
  }
  *result = address;
  return hipSuccess;
}

HIP_API hipError_t hipHostFree(void* address) {
  return address ? release(address, Kind::Host, hipErrorInvalidValue) : hipSuccess;
}

HIP_API hipError_t hipIpcGetMemHandle(hipIpcMemHandle_t* result, void* address) {
  const auto found = find(address);
  struct stat file;
  if (!result || !found || found->first != address || found->second.kind != Kind::Device ||
      fstat(found->second.file, &file) != 0) {
    return refuse(hipErrorInvalidValue);
  }
  const Allocation& allocation = found->second;
  const Handle handle = {getpid(), allocation.file, file.st_ino, allocation.size,
                         allocation.coherent};
  *result = {};
  std::memcpy(result->reserved, &handle, sizeof handle);
  return hipSuccess;
}

HIP_API hipError_t hipIpcOpenMemHandle(void** result, hipIpcMemHandle_t bytes, unsigned flags) {
  constexpr unsigned kLazyEnablePeerAccess = 1;
  Handle handle;
  std::memcpy(&handle, bytes.reserved, sizeof handle);
  if (!result || flags != kLazyEnablePeerAccess || handle.size == 0) {
    return refuse(hipErrorInvalidValue);
  }
  if (handle.process == getpid()) return refuse(hipErrorInvalidContext);
  const std::string path =
      "/proc/" + std::to_string(handle.process) + "/fd/" + std::to_string(handle.file);
  struct stat named;
  if (stat(path.c_str(), &named) != 0 || named.st_ino != handle.inode) {
    return refuse(hipErrorInvalidDevicePointer);
  }
  const int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
  if (file < 0) return refuse(hipErrorInvalidDevicePointer);
  return map(result, {Kind::Imported, current_device(), handle.coherent, handle.size, file});
}

HIP_API hipError_t hipIpcCloseMemHandle(void* address) {
  return release(address, Kind::Imported, hipErrorInvalidValue);
}

HIP_API hipError_t hipMemsetAsync(void* to, int value, std::size_t size, Stream* stream) {
  if (!is_usable(to, size)) return refuse(hipErrorInvalidValue);
  return enqueue(stream, [=](Stream&) {
    if (size != 0) fill(static_cast<char*>(to), value, size);
    return hipSuccess;
  });
}

HIP_API hipError_t hipMemsetD32Async(void* to, int value, std::size_t count, Stream* stream) {
  if (!is_usable(to, count * sizeof value)) return refuse(hipErrorInvalidValue);
  return enqueue(stream, [=](Stream&) {
    std::fill_n(static_cast<int*>(to), count, value);
    return hipSuccess;
  });
}

HIP_API hipError_t hipMemcpyAsync(void* to, const void* from, std::size_t size, unsigned kind,
                                  Stream* stream) {
  constexpr unsigned kDefault = 4;
  if (kind > kDefault) return refuse(hipErrorInvalidMemcpyDirection);
  // A copy between plain host memory and another GPU is refused. HIP would move it to that GPU's
  // null stream, where it can deadlock.
  const auto target = find(to), source = find(from);
  const auto on_gpu = target ? target : source;
  if (!target != !source && on_gpu->second.device != current_device()) {
    return refuse(hipErrorInvalidValue);
  }
  if (!is_usable(to, size) || !is_usable(from, size)) return refuse(hipErrorInvalidValue);
  return enqueue(stream, [=](Stream&) {
    if (size != 0) std::memcpy(to, from, size);
    return hipSuccess;
  });
}

}  // namespace moeway::emulator
