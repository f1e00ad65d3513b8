// The HIP stand-in: modules and launches.
//
// An image must be a real offload bundle, and a function must be in its first GPU code object. What
// then runs is the kernel of that name as compiled for the host. MOEWAY_EMULATOR_FAULTY names a
// kernel that is to give wrong results, as if it had been miscompiled.

#include <cstdlib>
#include <cstring>
#include <list>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "runtime.h"

namespace moeway::emulator {
namespace {

struct Function {
  const simt::Kernel* kernel;
  int device;
  const void* module_global;
  bool is_faulty;
};

struct Module {
  std::string code_object;
  int device;
  std::list<Function> functions;
  alignas(16) char global[256] = {};
};

struct Registry {
  std::mutex mutex;
  std::map<std::string_view, const simt::Kernel*> kernels;
  std::map<std::string_view, std::size_t> global_sizes;
  std::set<Module*> modules;
  std::set<const Function*> functions;
};

// Kernels register themselves while the library loads, and may run while the process exits.
Registry& registry() {
  static Registry& only = *new Registry;
  return only;
}

// Reads a number of a bundle's header, and moves `at` past it.
u64 read_u64(const char*& at) {
  u64 number;
  std::memcpy(&number, at, sizeof number);
  at += sizeof number;
  return number;
}

// Finds the first GPU code object in a bundle.
hipError_t unbundle(const char* image, std::string& code_object) {
  constexpr std::string_view kMagic = "__CLANG_OFFLOAD_BUNDLE__", kGpu = "amdgcn-amd-amdhsa--";
  if (std::strncmp(image, kMagic.data(), kMagic.size()) != 0) return refuse(hipErrorInvalidImage);
  const char* at = image + kMagic.size();
  for (u64 num_entries = read_u64(at); num_entries > 0; --num_entries) {
    const u64 offset = read_u64(at), size = read_u64(at), name_size = read_u64(at);
    if (std::string_view(at, name_size).find(kGpu) != std::string_view::npos) {
      code_object.assign(image + offset, size);
      return hipSuccess;
    }
    at += name_size;
  }
  return refuse(hipErrorNoBinaryForGpu);
}

// The bytes that the `extra` list of a launch describes, or nothing if it is malformed. The tags 1,
// 2 and 3 are HIP_LAUNCH_PARAM_BUFFER_POINTER, HIP_LAUNCH_PARAM_BUFFER_SIZE and
// HIP_LAUNCH_PARAM_END.
std::string_view packed_arguments(void** extra) {
  const auto is = [&](int i, std::size_t tag) { return extra[i] == reinterpret_cast<void*>(tag); };
  if (!is(0, 1) || !is(2, 2) || !is(4, 3) || !extra[1] || !extra[3]) return {};
  return {static_cast<const char*>(extra[1]), *static_cast<const std::size_t*>(extra[3])};
}

}  // namespace

HIP_API hipError_t hipModuleLoadData(Module** result, const void* image) {
  if (!result || !image) return refuse(hipErrorInvalidValue);
  std::string code_object;
  if (const hipError_t error = unbundle(static_cast<const char*>(image), code_object)) return error;
  const std::lock_guard lock(registry().mutex);
  *result = new Module{std::move(code_object), current_device(), {}};
  registry().modules.insert(*result);
  return hipSuccess;
}

HIP_API hipError_t hipModuleUnload(Module* module) {
  const std::lock_guard lock(registry().mutex);
  if (!registry().modules.erase(module)) return refuse(hipErrorInvalidHandle);
  for (const Function& function : module->functions) registry().functions.erase(&function);
  delete module;
  return hipSuccess;
}

HIP_API hipError_t hipModuleGetFunction(const Function** result, Module* module, const char* name) {
  if (!result || !name) return refuse(hipErrorInvalidValue);
  const std::lock_guard lock(registry().mutex);
  if (!registry().modules.contains(module)) return refuse(hipErrorInvalidHandle);
  if (module->device != current_device()) return refuse(hipErrorInvalidDevice);
  const auto kernel = registry().kernels.find(name);
  const bool on_gpu = module->code_object.find(std::string(name) + ".kd") != std::string::npos;
  if (!on_gpu || kernel == registry().kernels.end()) return refuse(hipErrorNotFound);
  const char* faulty = std::getenv("MOEWAY_EMULATOR_FAULTY");
  *result = &module->functions.emplace_back(
      Function{kernel->second, module->device, module->global, faulty && kernel->first == faulty});
  registry().functions.insert(*result);
  return hipSuccess;
}

HIP_API hipError_t hipModuleGetGlobal(void** address, std::size_t* size, Module* module,
                                      const char* name) {
  if (!name) return refuse(hipErrorInvalidValue);
  const std::lock_guard lock(registry().mutex);
  if (!registry().modules.contains(module)) return refuse(hipErrorInvalidHandle);
  const auto global = registry().global_sizes.find(name);
  if (global == registry().global_sizes.end() ||
      module->code_object.find(name) == std::string::npos) {
    return refuse(hipErrorNotFound);
  }
  if (address) *address = module->global;
  if (size) *size = global->second;
  return hipSuccess;
}

HIP_API hipError_t hipModuleLaunchKernel(const Function* handle, unsigned grid_x, unsigned grid_y,
                                         unsigned grid_z, unsigned block_x, unsigned block_y,
                                         unsigned block_z, unsigned shared_bytes, Stream* stream,
                                         void** parameters, void** extra) {
  Function function;
  {
    const std::lock_guard lock(registry().mutex);
    if (!registry().functions.contains(handle)) return refuse(hipErrorInvalidHandle);
    function = *handle;
  }
  if (function.device != current_device()) return refuse(hipErrorInvalidDevice);
  if (grid_x == 0 || block_x == 0 || block_x > kMaxBlockThreads || u64(grid_x) * block_x >> 32) {
    return refuse(hipErrorInvalidConfiguration);
  }
  // HIP allows these, but the emulator runs only whole waves in one dimension.
  if (grid_y != 1 || grid_z != 1 || block_y != 1 || block_z != 1 || block_x % kLanes != 0 ||
      shared_bytes != 0) {
    return refuse(hipErrorInvalidConfiguration);
  }
  if (!parameters == !extra) return refuse(hipErrorInvalidValue);

  std::string args(extra ? packed_arguments(extra) : "");
  if (parameters) {
    args.resize(function.kernel->args_size);
    for (const auto [offset, size] : function.kernel->parameters) {
      std::memcpy(&args[offset], *parameters++, size);
    }
  }
  if (args.size() != function.kernel->args_size) return refuse(hipErrorInvalidValue);
  return enqueue(stream, [=, args = std::vector(args.begin(), args.end())](Stream& running) {
    return run_grid(running, {function.kernel, args.data(), function.module_global, function.device,
                              grid_x, block_x, function.is_faulty});
  });
}

}  // namespace moeway::emulator

namespace moeway::simt {

void Kernel::add(std::size_t size, std::size_t alignment) {
  parameters.push_back({(args_size + alignment - 1) / alignment * alignment, size});
  args_size = parameters.back().offset + size;
}

void Kernel::announce() const { emulator::registry().kernels[name] = this; }

Global::Global(const char* name, std::size_t size) {
  emulator::registry().global_sizes[name] = size;
}

}  // namespace moeway::simt
