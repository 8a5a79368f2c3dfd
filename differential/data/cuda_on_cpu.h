// The part of CUDA that SGLang's copy kernels use, for g++. A launch runs its threads one after another, so a kernel
// whose threads cooperate must not build: barriers, shuffles and shared memory are left undeclared on purpose.
#pragma once
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>

#include <algorithm>
#include <atomic>
#include <cassert>
#include <csetjmp>
#include <cstdint>
#include <cstring>
#include <optional>
#include <ranges>
#include <sstream>
#include <vector>

#define CUDA_VERSION 12000  // batched copies came with 12.8
#define __host__
#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __builtin_assume(...)
#define __forceinline__ inline

struct dim3 {
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  unsigned x, y, z;
};
struct uint1 { uint32_t x; };
struct alignas(8) uint2 { uint32_t x, y; };
struct alignas(16) uint4 { uint32_t x, y, z, w; };
struct float2;
struct float4;
#define OPAQUE(name, count) struct name { char bytes[count]; };
OPAQUE(__half, 2) OPAQUE(__half2, 4) OPAQUE(__nv_bfloat16, 2) OPAQUE(__nv_bfloat162, 4)
OPAQUE(__nv_fp8_e4m3, 1) OPAQUE(__nv_fp8x2_e4m3, 2) OPAQUE(__nv_fp8x4_e4m3, 4)
OPAQUE(__nv_fp8_e5m2, 1) OPAQUE(__nv_fp8x2_e5m2, 2) OPAQUE(__nv_fp8x4_e5m2, 4)
#undef OPAQUE
inline dim3 gridDim, blockDim, blockIdx, threadIdx;

enum cudaError_t {
  cudaSuccess,
  cudaErrorInvalidValue,
  cudaErrorInvalidConfiguration,
  cudaErrorIllegalAddress,
  cudaErrorMisalignedAddress,
  cudaErrorAssert,
};
inline const char* cudaGetErrorString(cudaError_t error) {
  const char* texts[] = {"no error", "invalid argument", "invalid configuration argument", "an illegal memory access",
                         "misaligned address", "device-side assert"};
  return texts[error];
}
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
enum CUresult { CUDA_SUCCESS };
inline CUresult cuGetErrorString(CUresult error, const char**) { return error; }

namespace emulated {

#define UNWATCHED __attribute__((no_sanitize("kernel-address")))
struct Span { uintptr_t start, end; };
// What the call's tensors and pointer tables lead to. Pageable host memory comes last: only a copy may touch it.
inline const Span* spans;
inline int reachable, all_spans;
inline std::jmp_buf launch;
inline uintptr_t stack_top;  // 0 outside a launch
extern "C" char __ehdr_start[] __attribute__((visibility("hidden"))), _end[] __attribute__((visibility("hidden")));

UNWATCHED inline bool is_within(uintptr_t start, size_t size, int count) {
  for (int index = 0; index < count; ++index)
    if (spans[index].start <= start && start < spans[index].end && size <= spans[index].end - start) return true;
  return false;
}

[[noreturn]] UNWATCHED inline void fail(cudaError_t error) {
  stack_top = 0;
  std::longjmp(launch, error);
}

UNWATCHED inline void access(uintptr_t start, size_t size) {
  if (!stack_top || (uintptr_t(&size) < start && start < stack_top)) return;
  if (uintptr_t(__ehdr_start) <= start && start < uintptr_t(_end)) return;
  if (!is_within(start, size, reachable)) fail(cudaErrorIllegalAddress);
  if (size <= 16 && !(size & (size - 1)) && start % size) fail(cudaErrorMisalignedAddress);
}

// PTX's vector load and store, with the registers in the order of their operands.
template <class... Words>
void load(const void* address, Words&... words) {
  access(uintptr_t(address), 4 * sizeof...(words));
  auto next = static_cast<const uint32_t*>(address);
  ((words = *next++), ...);
}
template <class... Words>
void store(void* address, Words... words) {
  access(uintptr_t(address), 4 * sizeof...(words));
  auto next = static_cast<uint32_t*>(address);
  ((*next++ = words), ...);
}

inline unsigned volume(dim3 extent) { return extent.x * extent.y * extent.z; }
inline dim3 place(unsigned index, dim3 extent) {
  return {index % extent.x, index / extent.x % extent.y, index / (extent.x * extent.y)};
}
inline unsigned lane() { return (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) % 32; }

template <class Kernel, class... Arguments>
__attribute__((noinline)) void run_threads(Kernel kernel, Arguments... arguments) {
  for (unsigned block = 0; block < volume(gridDim); ++block) {
    blockIdx = place(block, gridDim);
    for (unsigned thread = 0, threads = volume(blockDim); thread < threads; ++thread) {
      threadIdx = place(thread, blockDim);
      kernel(arguments...);
    }
  }
}

}  // namespace emulated

#undef assert
#define assert(condition) ((condition) ? void() : emulated::fail(cudaErrorAssert))

using cudaStream_t = void*;
enum cudaLaunchAttributeID {
  cudaLaunchAttributeClusterDimension,
  cudaLaunchAttributeCooperative,
  cudaLaunchAttributeProgrammaticStreamSerialization,
};
struct cudaLaunchAttribute {
  cudaLaunchAttributeID id;
  struct { dim3 clusterDim; int cooperative, programmaticStreamSerializationAllowed; } val;
};
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

template <class Kernel, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, Kernel kernel, Arguments... arguments) {
  using namespace emulated;
  gridDim = config->gridDim, blockDim = config->blockDim;
  if (!volume(gridDim) || !volume(blockDim) || volume(blockDim) > 1024) return cudaErrorInvalidConfiguration;
  if (int error = setjmp(launch)) return cudaError_t(error);
  stack_top = uintptr_t(__builtin_frame_address(1));
  run_threads(kernel, arguments...);
  stack_top = 0;
  return cudaSuccess;
}

enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost, cudaMemcpyDeviceToDevice, cudaMemcpyDefault };
inline cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t size, cudaMemcpyKind, cudaStream_t) {
  for (const void* each : {source, static_cast<const void*>(target)})
    if (size && !emulated::is_within(uintptr_t(each), size, emulated::all_spans)) return cudaErrorInvalidValue;
  std::memmove(target, source, size);
  return cudaSuccess;
}
inline cudaError_t cudaHostGetDevicePointer(void** on_device, void* on_host, unsigned) {
  *on_device = on_host;
  return emulated::is_within(uintptr_t(on_host), 1, emulated::reachable) ? cudaSuccess : cudaErrorInvalidValue;
}

// Each is its value on the emulated device. With few multiprocessors, small batches reach every launch shape.
enum cudaDeviceAttr {
  cudaDevAttrComputeCapabilityMinor = 0,
  cudaDevAttrMultiProcessorCount = 2,
  cudaDevAttrComputeCapabilityMajor = 8,
  cudaDevAttrMaxSharedMemoryPerBlock = 48 << 10,
  cudaDevAttrMaxSharedMemoryPerBlockOptin = 163 << 10,
};
inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = attribute;
  return cudaSuccess;
}

// SGLang's headers name these. Nothing defines them, so a kernel that calls one does not link.
enum { cudaFuncAttributeMaxDynamicSharedMemorySize, cudaFuncAttributePreferredSharedMemoryCarveout };
enum { cudaSharedmemCarveoutDefault = -1, cudaSharedmemCarveoutMaxL1 = 0, cudaSharedmemCarveoutMaxShared = 100 };
cudaError_t cudaFuncSetAttribute(...);
cudaError_t cudaOccupancyAvailableDynamicSMemPerBlock(...);
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(...);
cudaError_t cudaRuntimeGetVersion(...);
namespace sglang {
template <class>
struct DTypeTrait;
template <class T>
using packed_t = typename DTypeTrait<T>::packed_t;
namespace device {
enum class ReductionOp { SUM, MAX, MIN };
template <ReductionOp, class>
struct ReductionTrait;
}  // namespace device
}  // namespace sglang

// g++ calls these before each access through a pointer.
#define WATCH(name, size, ...) \
  extern "C" UNWATCHED __attribute__((used)) inline void __asan_##name##_noabort(uintptr_t start __VA_OPT__(, ) __VA_ARGS__) { \
    emulated::access(start, size); \
  }
WATCH(load1, 1) WATCH(load2, 2) WATCH(load4, 4) WATCH(load8, 8) WATCH(load16, 16) WATCH(loadN, size, size_t size)
WATCH(store1, 1) WATCH(store2, 2) WATCH(store4, 4) WATCH(store8, 8) WATCH(store16, 16) WATCH(storeN, size, size_t size)
#undef WATCH
#define IGNORE(name, ...) extern "C" UNWATCHED __attribute__((used)) inline void __asan_##name(__VA_ARGS__) {}
IGNORE(handle_no_return) IGNORE(before_dynamic_init, const void*) IGNORE(after_dynamic_init)
#undef IGNORE
extern "C" __attribute__((used, visibility("default"))) inline void emulated_reach(
    const emulated::Span* spans, int reachable, int all_spans) {
  emulated::spans = spans, emulated::reachable = reachable, emulated::all_spans = all_spans;
}
