// The HIP stand-in: streams and events. A stream is a thread that works through a queue, with a
// further thread for each other compute unit, so that the blocks of a grid really run at the same
// time.

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <future>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "runtime.h"

namespace moeway::emulator {
namespace {

// A thread that does jobs in order, and none after one has failed.
class Worker {
 public:
  Worker() : thread_([this] { work(); }) {}
  ~Worker() {
    push(nullptr);
    thread_.join();
  }

  hipError_t push(std::function<hipError_t()> job) {
    const std::lock_guard lock(mutex_);
    jobs_.push_back(std::move(job));
    pushed_.notify_one();
    return error_;
  }

  hipError_t drain() {
    std::unique_lock lock(mutex_);
    drained_.wait(lock, [&] { return jobs_.empty(); });
    return error_;
  }

 private:
  void work() {
    std::unique_lock lock(mutex_);
    for (;;) {
      pushed_.wait(lock, [&] { return !jobs_.empty(); });
      const auto job = std::move(jobs_.front());
      if (!job) return;
      if (error_ == hipSuccess) {
        lock.unlock();
        const hipError_t error = job();
        lock.lock();
        error_ = error;
      }
      jobs_.pop_front();
      if (jobs_.empty()) drained_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable pushed_, drained_;
  std::deque<std::function<hipError_t()>> jobs_;
  hipError_t error_ = hipSuccess;
  std::thread thread_;
};

}  // namespace

using Recording = std::vector<std::function<hipError_t(Stream&)>>;

// `passed` becomes ready when the work ends that was queued before the last hipEventRecord.
struct Event {
  std::shared_future<void> passed;
};

class Stream {
 public:
  // While there is a recording, work is added to it and does not run.
  std::optional<Recording> recording;
  const int device = current_device();
  std::unique_ptr<Worker> other_units[kComputeUnits - 1];
  Worker queue;
};

namespace {

struct Registry {
  std::mutex mutex;
  std::map<Stream*, std::shared_ptr<Stream>> created;
  std::shared_ptr<Stream> defaults[kNumDevices];
};

// Never destroyed: kernels may still run while the process exits.
Registry& registry = *new Registry;

// Null names the current device's default stream.
std::shared_ptr<Stream> find(Stream* stream) {
  const std::lock_guard lock(registry.mutex);
  if (!stream) {
    auto& standard = registry.defaults[current_device()];
    if (!standard) standard = std::make_shared<Stream>();
    return standard;
  }
  const auto entry = registry.created.find(stream);
  return entry == registry.created.end() ? nullptr : entry->second;
}

hipError_t checked(hipError_t error) { return error == hipSuccess ? error : refuse(error); }

}  // namespace

hipError_t enqueue(Stream* handle, std::function<hipError_t(Stream&)> work) {
  const auto stream = find(handle);
  if (!stream) return refuse(hipErrorInvalidHandle);
  if (stream->device != current_device()) return refuse(hipErrorInvalidDevice);
  if (stream->recording) return stream->recording->push_back(work), hipSuccess;
  return checked(stream->queue.push([work, &stream = *stream] { return work(stream); }));
}

hipError_t run_grid(Stream& stream, const Launch& launch) {
  if (simt::is_counting) count_launch(launch.device);
  const auto run_unit = [&launch](unsigned unit) {
    for (unsigned block = unit; block < launch.grid_blocks; block += kComputeUnits) {
      if (const hipError_t error = run_block(launch, block)) return error;
    }
    return hipSuccess;
  };
  const unsigned num_others = std::min(launch.grid_blocks, kComputeUnits) - 1;
  for (unsigned i = 0; i < num_others; ++i) {
    if (!stream.other_units[i]) stream.other_units[i] = std::make_unique<Worker>();
    stream.other_units[i]->push([=] { return run_unit(i + 1); });
  }
  hipError_t error = run_unit(0);
  for (unsigned i = 0; i < num_others; ++i) error = std::max(error, stream.other_units[i]->drain());
  return error;
}

void drain_device(int device) {
  std::vector<std::shared_ptr<Stream>> streams;
  {
    const std::lock_guard lock(registry.mutex);
    if (registry.defaults[device]) streams.push_back(registry.defaults[device]);
    for (const auto& [handle, stream] : registry.created) {
      if (stream->device == device) streams.push_back(stream);
    }
  }
  for (const auto& stream : streams) stream->queue.drain();
}

HIP_API hipError_t hipStreamCreateWithFlags(Stream** result, unsigned flags) {
  constexpr unsigned kNonBlocking = 1;
  if (!result || flags > kNonBlocking) return refuse(hipErrorInvalidValue);
  const auto stream = std::make_shared<Stream>();
  const std::lock_guard lock(registry.mutex);
  registry.created[stream.get()] = stream;
  *result = stream.get();
  return hipSuccess;
}

HIP_API hipError_t hipDeviceGetStreamPriorityRange(int* least, int* greatest) {
  if (!least || !greatest) return refuse(hipErrorInvalidValue);
  *least = 1;
  *greatest = -1;
  return hipSuccess;
}

HIP_API hipError_t hipStreamCreateWithPriority(Stream** result, unsigned flags, int) {
  return hipStreamCreateWithFlags(result, flags);
}

HIP_API hipError_t hipStreamDestroy(Stream* handle) {
  const auto stream = handle ? find(handle) : nullptr;
  if (!stream) return refuse(hipErrorInvalidHandle);
  stream->queue.drain();
  const std::lock_guard lock(registry.mutex);
  registry.created.erase(handle);
  return hipSuccess;
}

HIP_API hipError_t hipStreamSynchronize(Stream* handle) {
  const auto stream = find(handle);
  if (stream && stream->recording) return refuse(hipErrorStreamCaptureUnsupported);
  return checked(stream ? stream->queue.drain() : hipErrorInvalidHandle);
}

HIP_API hipError_t hipDeviceSynchronize() { return drain_device(current_device()), hipSuccess; }

HIP_API int hipGetStreamDeviceId(Stream* handle) {
  const auto stream = find(handle);
  return stream ? stream->device : -1;
}

HIP_API hipError_t hipEventCreateWithFlags(Event** result, unsigned flags) {
  constexpr unsigned kDisableTiming = 2;
  if (!result || flags != kDisableTiming) return refuse(hipErrorInvalidValue);
  *result = new Event;
  return hipSuccess;
}

HIP_API hipError_t hipEventDestroy(Event* event) {
  delete event;
  return hipSuccess;
}

// If the stream fails first, the promise is dropped, and that ends the waits too.
HIP_API hipError_t hipEventRecord(Event* event, Stream* stream) {
  const auto promise = std::make_shared<std::promise<void>>();
  event->passed = promise->get_future();
  return enqueue(stream, [promise](Stream&) { return promise->set_value(), hipSuccess; });
}

HIP_API hipError_t hipStreamWaitEvent(Stream* stream, Event* event, unsigned flags) {
  if (flags != 0) return refuse(hipErrorInvalidValue);
  return enqueue(stream, [passed = event->passed](Stream&) {
    if (passed.valid()) passed.wait();
    return hipSuccess;
  });
}

HIP_API hipError_t hipStreamIsCapturing(Stream* handle, unsigned* status) {
  const auto stream = find(handle);
  if (!stream || !status) return refuse(hipErrorInvalidHandle);
  *status = stream->recording.has_value();
  return hipSuccess;
}

// These three stand for HIP's graphs, with which XLA makes its command buffers. A recording lives
// as long as the process.
HIP_API void moeway_emulator_record(Stream* stream) { stream->recording.emplace(); }

HIP_API const Recording* moeway_emulator_end_recording(Stream* stream) {
  return new Recording(*std::exchange(stream->recording, {}));
}

HIP_API void moeway_emulator_replay(const Recording* recording, Stream* stream) {
  for (const auto& work : *recording) stream->queue.push([&work, stream] { return work(*stream); });
}

}  // namespace moeway::emulator
