// A mock GPU, to preload under PyTorch's CUDA build. Memory is address space that nobody touches, and kernels do
// nothing, so all of PyTorch's host code runs as it would on a GPU.
//
// Only calls whose answers matter are here. environment.py defines all others that PyTorch and Triton import, to return
// success. It also describes the card, in variables whose names begin with MOCK_CUDA_.

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <cudnn.h>
#include <dlfcn.h>
#include <sys/mman.h>

#include <atomic>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>

// Counters, which runtime.py reads by name.
std::atomic<long> mock_cuda_launches;  // of ATen's and Triton's kernels; not those of cuBLAS, cuDNN or NCCL
std::atomic<long> mock_cuda_host_waits;
std::atomic<long> mock_cuda_pinned_bytes;  // all that was ever pinned
std::atomic<long> mock_cuda_matmuls;       // cuBLAS's
std::atomic<long> mock_cuda_matmul_flops;

namespace {

constexpr int kCudaVersion = 13000;
constexpr int kNcclVersion = 22907;
constexpr size_t kLargestCopy = 65536;  // bytes; larger copies and fills are skipped, and so cost no memory

const char* card_text(const std::string& name) {
  const char* value = getenv(("MOCK_CUDA_" + name).c_str());
  return value ? value : "0";
}

long card(const std::string& name) {
  return atol(card_text(name));
}

// 90 is Hopper.
int compute_capability() {
  return 10 * card("GENERATION");
}

int device_attribute(int which) {
  switch (which) {
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY:
      return 1024;
    case cudaDevAttrMaxBlockDimZ:
      return 64;
    case cudaDevAttrMaxGridDimX:
      return 2147483647;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ:
      return 65535;
    case cudaDevAttrMaxSharedMemoryPerBlock:
      return 49152;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      return card("SHARED_BYTES") - 1024;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
      return card("SHARED_BYTES");
    case cudaDevAttrWarpSize:
      return 32;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor:
      return 65536;
    case cudaDevAttrClockRate:
      return 1980000;
    case cudaDevAttrMemoryClockRate:
      return 2619000;
    case cudaDevAttrGlobalMemoryBusWidth:
      return 5120;
    case cudaDevAttrL2CacheSize:
      return card("L2_BYTES");
    case cudaDevAttrMultiProcessorCount:
      return card("CORES");
    case cudaDevAttrMaxThreadsPerMultiProcessor:
      return 2048;
    case cudaDevAttrMaxBlocksPerMultiprocessor:
      return 32;
    case CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED:
      return compute_capability() >= 90;
    case cudaDevAttrComputeCapabilityMajor:
      return compute_capability() / 10;
    case cudaDevAttrComputeCapabilityMinor:
      return compute_capability() % 10;
    default:
      return 0;
  }
}

// For a stream, an event, a module or a descriptor. It is unique, and points to nothing.
template <typename Handle>
void new_handle(Handle* handle) {
  static std::atomic<long> last{16};
  *handle = (Handle)(last += 16);
}

struct Block {
  size_t bytes;
  cudaMemoryType type;
};

std::mutex blocks_lock;
auto& blocks = *new std::map<char*, Block>;  // never destroyed, since PyTorch frees memory at exit

cudaError_t allocate(void** pointer, size_t bytes, cudaMemoryType type) {
  // One byte more, since mmap refuses a size of zero.
  *pointer = mmap(nullptr, bytes + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*pointer == MAP_FAILED) {
    return cudaErrorMemoryAllocation;
  }
  std::lock_guard<std::mutex> guard(blocks_lock);
  blocks[(char*)*pointer] = {bytes, type};
  return cudaSuccess;
}

cudaMemoryType type_of(const void* pointer) {
  std::lock_guard<std::mutex> guard(blocks_lock);
  auto following = blocks.upper_bound((char*)pointer);
  if (following == blocks.begin()) {
    return cudaMemoryTypeUnregistered;
  }
  auto [start, block] = *--following;
  return pointer < start + block.bytes ? block.type : cudaMemoryTypeUnregistered;
}

struct LaunchConfiguration {
  dim3 grid;
  dim3 block;
  size_t shared_bytes;
  void* stream;
};

thread_local LaunchConfiguration next_launch;
thread_local cudaError_t last_error = cudaSuccess;

// Runs nothing, but refuses an empty or oversized launch as a GPU would.
cudaError_t launch(dim3 grid, dim3 block) {
  mock_cuda_launches++;
  bool is_empty = !grid.x || !grid.y || !grid.z || !block.x;
  bool is_too_large = grid.y > 65535 || grid.z > 65535 || block.x * block.y * block.z > 1024;
  if (is_empty || is_too_large) {
    last_error = cudaErrorInvalidConfiguration;
    return last_error;
  }
  return cudaSuccess;
}

CUresult launch_by_driver(dim3 grid, dim3 block) {
  return launch(grid, block) == cudaSuccess ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

cudaError_t host_wait() {
  mock_cuda_host_waits++;
  return cudaSuccess;
}

int succeed() {
  return 0;
}

int count_matmul(double m_times_n_times_k) {
  mock_cuda_matmuls++;
  mock_cuda_matmul_flops += llround(2 * m_times_n_times_k);
  return 0;
}

struct NcclId {
  char bytes[128];
};

// Counts every request, so that a communicator has the same number on all of its ranks.
std::atomic<long> communicators;
std::mutex nccl_lock;
auto& nccl_log = *new std::string;

// One line for each call: communicator, operation, elements, ncclDataType_t, and the peer or -1.
int log_nccl(void* communicator, const char* operation, size_t count, int type, int peer) {
  char line[128];
  snprintf(line, sizeof line, "%ld %s %zu %d %d\n", (long)communicator, operation, count, type, peer);
  std::lock_guard<std::mutex> guard(nccl_lock);
  nccl_log += line;
  return 0;
}

}  // namespace

extern "C" {

// ---- The device

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 1;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = kCudaVersion;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = kCudaVersion;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  *value = device_attribute(which);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* device, int) {
  *device = {};
  snprintf(device->name, sizeof device->name, "%s (mock)", card_text("NAME"));
  device->totalGlobalMem = card("MEMORY_BYTES");  // reported, but not enforced
  device->major = device_attribute(cudaDevAttrComputeCapabilityMajor);
  device->minor = device_attribute(cudaDevAttrComputeCapabilityMinor);
  device->multiProcessorCount = device_attribute(cudaDevAttrMultiProcessorCount);
  device->warpSize = device_attribute(cudaDevAttrWarpSize);
  device->maxThreadsPerBlock = device_attribute(cudaDevAttrMaxThreadsPerBlock);
  device->maxThreadsPerMultiProcessor = device_attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  device->maxBlocksPerMultiProcessor = device_attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
  device->regsPerBlock = device_attribute(cudaDevAttrMaxRegistersPerBlock);
  device->regsPerMultiprocessor = device_attribute(cudaDevAttrMaxRegistersPerMultiprocessor);
  device->sharedMemPerBlock = device_attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  device->sharedMemPerBlockOptin = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  device->sharedMemPerMultiprocessor = device_attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  device->l2CacheSize = device_attribute(cudaDevAttrL2CacheSize);
  device->memoryBusWidth = device_attribute(cudaDevAttrGlobalMemoryBusWidth);
  for (int axis = 0; axis < 3; axis++) {
    device->maxThreadsDim[axis] = device_attribute(cudaDevAttrMaxBlockDimX + axis);
    device->maxGridSize[axis] = device_attribute(cudaDevAttrMaxGridDimX + axis);
  }
  return cudaSuccess;
}

// ---- Memory

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  return allocate(pointer, bytes, cudaMemoryTypeDevice);
}

cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) {
  mock_cuda_pinned_bytes += bytes;
  return allocate(pointer, bytes, cudaMemoryTypeHost);
}

cudaError_t cudaFree(void* pointer) {
  std::lock_guard<std::mutex> guard(blocks_lock);
  auto found = blocks.find((char*)pointer);
  if (found != blocks.end()) {
    munmap(pointer, found->second.bytes + 1);
    blocks.erase(found);
  }
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* pointer) {
  return cudaFree(pointer);
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = card("MEMORY_BYTES");
  *total = *free;
  return cudaSuccess;
}

// An expandable segment reserves its addresses at once, and later maps pages, which here are there already.
CUresult cuMemAddressReserve(CUdeviceptr* pointer, size_t bytes, size_t, CUdeviceptr, unsigned long long) {
  return allocate((void**)pointer, bytes, cudaMemoryTypeDevice) ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr pointer, size_t) {
  cudaFree((void*)pointer);
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t, const CUmemAllocationProp*, unsigned long long) {
  new_handle(handle);
  return CUDA_SUCCESS;
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind, cudaStream_t) {
  if (bytes <= kLargestCopy) {
    memmove(target, source, bytes);
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* target, const void* source, size_t bytes, cudaMemcpyKind kind) {
  cudaMemcpyAsync(target, source, bytes, kind, nullptr);
  return host_wait();
}

cudaError_t cudaMemsetAsync(void* target, int value, size_t bytes, cudaStream_t) {
  if (bytes <= kLargestCopy) {
    memset(target, value, bytes);
  }
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  *attributes = {};
  attributes->type = type_of(pointer);
  attributes->devicePointer = (void*)pointer;
  attributes->hostPointer = (void*)pointer;
  return cudaSuccess;
}

// ---- Streams and events. All work is over at once, and every span takes one millisecond.

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  new_handle(stream);
  return cudaSuccess;
}

cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) {
  *priority = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long*,
                                     cudaGraph_t*, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  new_handle(event);
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) {
  *milliseconds = 1;
  return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t) {
  return host_wait();
}

cudaError_t cudaStreamSynchronize(cudaStream_t) {
  return host_wait();
}

cudaError_t cudaDeviceSynchronize() {
  return host_wait();
}

// ---- Errors

cudaError_t cudaGetLastError() {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

cudaError_t cudaPeekAtLastError() {
  return last_error;
}

const char* cudaGetErrorName(cudaError_t error) {
  return error == cudaErrorInvalidConfiguration ? "cudaErrorInvalidConfiguration" : "cudaErrorUnknown";
}

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorInvalidConfiguration ? "invalid configuration argument" : "error in the mock runtime";
}

// ---- Kernels. nvcc turns kernel<<<...>>>() into the calls that begin with two underscores.

void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, void* stream) {
  next_launch = {grid, block, shared_bytes, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, void** stream) {
  *grid = next_launch.grid;
  *block = next_launch.block;
  *shared_bytes = next_launch.shared_bytes;
  *stream = next_launch.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(void** kernel, const void* function) {
  *kernel = (void*)function;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(void*, dim3 grid, dim3 block, void**, size_t, cudaStream_t) {
  return launch(grid, block);
}

cudaError_t cudaLaunchKernel(const void*, dim3 grid, dim3 block, void**, size_t, cudaStream_t) {
  return launch(grid, block);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void*, void**) {
  return launch(config->gridDim, config->blockDim);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  attributes->ptxVersion = compute_capability();
  attributes->binaryVersion = compute_capability();
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* count, const void*, int, size_t, unsigned) {
  *count = 2;
  return cudaSuccess;
}

// ---- The driver, for Triton and for the kernels that ATen compiles at run time

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (!*function) {
    *function = (void*)succeed;
  }
  if (result) {
    *result = cudaDriverEntryPointSuccess;
  }
  return cudaSuccess;
}

CUresult cuDriverGetVersion(int* version) {
  *version = kCudaVersion;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int) {
  *device = 0;
  return CUDA_SUCCESS;
}

// The driver and the runtime number their attributes alike.
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  *value = device_attribute(which);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* is_active) {
  *flags = 0;
  *is_active = 1;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  *device = 0;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = (CUcontext)16;
  return CUDA_SUCCESS;
}

CUresult cuModuleLoad(CUmodule* module, const char*) {
  new_handle(module);
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void*) {
  new_handle(module);
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char*) {
  new_handle(function);
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
  *value = 0;
  if (which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) {
    *value = 1024;
  }
  if (which == CU_FUNC_ATTRIBUTE_NUM_REGS) {
    *value = 32;
  }
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult, const char** text) {
  *text = "the mock driver refused a launch or a pointer";
  return CUDA_SUCCESS;
}

// Triton asks this of each argument, and so refuses a tensor that is on the CPU.
CUresult cuPointerGetAttribute(void* value, CUpointer_attribute, CUdeviceptr pointer) {
  *(CUdeviceptr*)value = pointer;
  return type_of((void*)pointer) == cudaMemoryTypeUnregistered ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned, CUstream, void**, void**) {
  return launch_by_driver({grid_x, grid_y, grid_z}, {block_x, block_y, block_z});
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction, void**, void**) {
  dim3 grid(config->gridDimX, config->gridDimY, config->gridDimZ);
  dim3 block(config->blockDimX, config->blockDimY, config->blockDimZ);
  return launch_by_driver(grid, block);
}

// ---- cuBLAS has an algorithm for every product, and counts it. Trailing arguments of no use here are left out.

int cublasCreate_v2(void** handle) {
  new_handle(handle);
  return 0;
}

int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void* results, int* count) {
  memset(results, 0, 96);  // one cublasLtMatmulHeuristicResult_t
  *count = 1;
  return 0;
}

int cublasGemmEx(void*, int, int, int m, int n, int k) {
  return count_matmul(1.0 * m * n * k);
}

int cublasSgemm_v2(void*, int, int, int m, int n, int k) {
  return count_matmul(1.0 * m * n * k);
}

int cublasDgemm_v2(void*, int, int, int m, int n, int k) {
  return count_matmul(1.0 * m * n * k);
}

int cublasGemmStridedBatchedEx(void*, int, int, int m, int n, int k, void*, void*, int, int, long, void*, int, int,
                               long, void*, void*, int, int, long, int batch) {
  return count_matmul(1.0 * batch * m * n * k);
}

int cublasSgemmStridedBatched(void*, int, int, int m, int n, int k, void*, void*, int, long, void*, int, long, void*,
                              void*, int, long, int batch) {
  return count_matmul(1.0 * batch * m * n * k);
}

// A layout's handle is its number of elements.
int cublasLtMatrixLayoutCreate(size_t* layout, int, size_t rows, size_t columns) {
  *layout = rows * columns;
  return 0;
}

// The three matrices have m k, k n and m n elements, however they are transposed.
int cublasLtMatmul(void*, void*, void*, void*, size_t a, void*, size_t b, void*, void*, size_t, void*, size_t result) {
  return count_matmul(sqrt(1.0 * a * b * result));
}

// ---- cuDNN's back end has one engine for every graph, which needs no workspace. Its front end is part of PyTorch.

size_t cudnnGetVersion() {
  return CUDNN_VERSION;
}

size_t cudnnGetCudartVersion() {
  return kCudaVersion;
}

cudnnStatus_t cudnnGetProperty(libraryPropertyType part, int* value) {
  const int version[] = {CUDNN_MAJOR, CUDNN_MINOR, CUDNN_PATCHLEVEL};
  *value = version[part];
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  new_handle(handle);
  return CUDNN_STATUS_SUCCESS;
}

void cudnnGetLastErrorString(char* message, size_t) {
  *message = 0;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t, cudnnBackendDescriptor_t* descriptor) {
  new_handle(descriptor);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t const, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t capacity, int64_t* count,
                                       void* values) {
  bool asks_for_engine = name == CUDNN_ATTR_ENGINEHEUR_RESULTS || name == CUDNN_ATTR_ENGINECFG_ENGINE;
  if (count) {
    *count = asks_for_engine || type == CUDNN_TYPE_INT64;
  }
  if (values && capacity && type == CUDNN_TYPE_INT32) {
    *(int32_t*)values = 0;
  }
  if (values && capacity && type == CUDNN_TYPE_INT64) {
    *(int64_t*)values = name == CUDNN_ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT;
  }
  return CUDNN_STATUS_SUCCESS;
}

// ---- NCCL moves nothing, and logs each call. Trailing arguments of no use here are left out.

const char* mock_cuda_nccl_log() {
  return nccl_log.c_str();
}

int ncclGetVersion(int* version) {
  *version = kNcclVersion;
  return 0;
}

int ncclCommGetAsyncError(void*, int* error) {
  *error = 0;
  return 0;
}

// A rank logs that it joins a communicator: with the color for the type, and its own place for the peer.
int ncclCommInitRankConfig(void** communicator, int, NcclId, int place) {
  *communicator = (void*)++communicators;
  return log_nccl(*communicator, "join", 0, 0, place);
}

// A negative color leaves the rank out.
int ncclCommSplit(void*, int color, int place, void** communicator) {
  void* number = (void*)++communicators;
  *communicator = color < 0 ? nullptr : number;
  return color < 0 ? 0 : log_nccl(number, "join", 0, color, place);
}

int ncclMemAlloc(void** pointer, size_t bytes) {
  return allocate(pointer, bytes, cudaMemoryTypeDevice);
}

int ncclCommWindowRegister(void* communicator, void*, size_t bytes, void** window) {
  new_handle(window);
  return log_nccl(communicator, "window", bytes, 0, -1);
}

int ncclGroupStart() {
  return log_nccl(nullptr, "group_start", 0, 0, -1);
}

int ncclGroupEnd() {
  return log_nccl(nullptr, "group_end", 0, 0, -1);
}

int ncclSend(void*, size_t count, int type, int peer, void* communicator) {
  return log_nccl(communicator, "send", count, type, peer);
}

int ncclRecv(void*, size_t count, int type, int peer, void* communicator) {
  return log_nccl(communicator, "recv", count, type, peer);
}

int ncclAllGather(void*, void*, size_t count, int type, void* communicator) {
  return log_nccl(communicator, "all_gather", count, type, -1);
}

int ncclAlltoAll(void*, void*, size_t count, int type, void* communicator) {
  return log_nccl(communicator, "all_to_all", count, type, -1);
}

int ncclAllReduce(void*, void*, size_t count, int type, int, void* communicator) {
  return log_nccl(communicator, "all_reduce", count, type, -1);
}

int ncclReduceScatter(void*, void*, size_t count, int type, int, void* communicator) {
  return log_nccl(communicator, "reduce_scatter", count, type, -1);
}

}  // extern "C"
