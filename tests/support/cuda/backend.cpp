// What torch's C++ asks of a device: a guard, an allocator, hooks, and a way to make a tensor.
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <cstring>
#include <mutex>

extern "C" {
struct Memory {
  int64_t used, peak, capacity;
} simulated_memory{0, 0, int64_t{80} << 30};
}

namespace {
using namespace c10;

const Device kDevice(kCUDA, 0);
const Stream kStream(Stream::DEFAULT, kDevice);

// There is one stream, and its work is always done.
struct Guard final : impl::NoOpDeviceGuardImpl<kCUDA> {
  Device getDevice() const override { return kDevice; }
  Device exchangeDevice(Device) const override { return kDevice; }
  Stream getStream(Device) const noexcept override { return kStream; }
  Stream exchangeStream(Stream) const noexcept override { return kStream; }
  Stream getDefaultStream(Device) const override { return kStream; }
  Stream getNewStream(Device, int) const override { return kStream; }
  Stream getStreamFromGlobalPool(Device, bool) const override { return kStream; }
  bool queryEvent(void*) const override { return true; }
  void record(void**, const Stream&, DeviceIndex, EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  void synchronizeEvent(void*) const override {}
  void synchronizeDevice(DeviceIndex) const override {}
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

// Host memory, counted in the CUDA allocator's unit. A block's first unit holds its size.
struct CountingAllocator final : Allocator {
  static constexpr int64_t kUnit = 512;

  DataPtr allocate(size_t bytes) override {
    if (!bytes) return {nullptr, kDevice};
    const int64_t size = (bytes + kUnit - 1) / kUnit * kUnit;
    count(size);
    auto* block = static_cast<char*>(std::aligned_alloc(kUnit, kUnit + size));
    std::memcpy(block, &size, sizeof size);
    std::memset(block + kUnit, 0xFF, size);  // NaN or -1, so that reading it unwritten shows
    return {block + kUnit, block, release, kDevice};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    std::memcpy(to, from, bytes);
  }

  static void release(void* block) {
    count(-*static_cast<int64_t*>(block));
    std::free(block);
  }

  static void count(int64_t change) {
    static std::mutex mutex;
    const std::lock_guard lock(mutex);
    auto& [used, peak, capacity] = simulated_memory;
    TORCH_CHECK_WITH(OutOfMemoryError, change < 0 || used + change <= capacity,
                     "CUDA out of memory. Tried to allocate ", change, " bytes.");
    peak = std::max(peak, used += change);
  }
} counting_allocator;
REGISTER_ALLOCATOR(kCUDA, &counting_allocator)

template <class T>
using Maybe = std::optional<T>;
const DispatchKeySet kKeys(DispatchKey::CUDA);

at::Tensor new_dense(IntArrayRef size, Maybe<ScalarType> dtype, Maybe<Layout>, Maybe<Device>,
                     Maybe<bool>, Maybe<MemoryFormat> format) {
  return at::detail::empty_generic(size, &counting_allocator, kKeys, dtype_or_default(dtype), format);
}

at::Tensor new_strided(IntArrayRef size, IntArrayRef strides, Maybe<ScalarType> dtype,
                       Maybe<Layout>, Maybe<Device>, Maybe<bool>) {
  return at::detail::empty_strided_generic(size, strides, &counting_allocator, kKeys,
                                           dtype_or_default(dtype));
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", new_dense);
  library.impl("empty_strided", new_strided);
}
}  // namespace

namespace at {
struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return 1; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

// FSDP2 frees its gathered weights, and makes room for them again, through this.
extern "C" void resize_storage(c10::StorageImpl* storage, int64_t bytes) {
  auto data = counting_allocator.allocate(bytes);
  if (const auto kept = std::min<size_t>(bytes, storage->nbytes())) {
    std::memcpy(data.get(), storage->data(), kept);
  }
  storage->set_data_ptr_noswap(std::move(data));
  storage->set_nbytes(bytes);
}
