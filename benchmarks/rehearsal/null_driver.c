// A GPU that does nothing. Allocations are addresses, launches are logged and dropped, and reads give zeros.
//
// null_driver.py builds it, and adds a `return 0` for every other CUDA, cuBLAS, cuDNN and NCCL function that torch
// imports. 0 is success in all four. Where no header declares a function, its unused last parameters are left out.
#define _GNU_SOURCE
#include <cuda.h>
#include <dlfcn.h>
#include <driver_types.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum {
  MOST_THREADS = 1024,
  MOST_GRID_X = INT32_MAX,
  MOST_GRID_YZ = 65535,
  REGISTER_FILE = 65536,
  DEFAULT_SHARED_BYTES = 49152,
  KERNEL_REGISTERS = 32,
};

static struct cudaDeviceProp gpu = {
    .warpSize = 32,
    .maxThreadsPerBlock = MOST_THREADS,
    .maxThreadsDim = {MOST_THREADS, MOST_THREADS, 64},
    .maxGridSize = {MOST_GRID_X, MOST_GRID_YZ, MOST_GRID_YZ},
    .regsPerBlock = REGISTER_FILE,
    .regsPerMultiprocessor = REGISTER_FILE,
    .sharedMemPerBlock = DEFAULT_SHARED_BYTES,
    .maxBlocksPerMultiProcessor = 16,
    .memoryBusWidth = 5120,
    .l2CacheSize = 50 << 20,
};
static int device_count = 1;
static __thread int current_device;

static const size_t ADDRESS_SPAN = 1ul << 44;
static char *first_address, *next_address;
static FILE *event_log;

static int log_event(const char *kind, const char *name) {
  if (event_log) fprintf(event_log, "%s\t%s\n", kind, name);
  return 0;
}

static bool on_device(const void *address) {
  return (char *)address >= first_address && (char *)address < first_address + ADDRESS_SPAN;
}

static int new_handle(void **handle) {
  *handle = calloc(1, 64);
  return 0;
}

// ---- For null_driver.py and the stubs that it writes

bool null_setup(const char *name, int capability, int processors, int threads, int shared_bytes, size_t memory_bytes,
                int devices) {
  snprintf(gpu.name, sizeof gpu.name, "%s", name);
  gpu.major = capability / 10;
  gpu.minor = capability % 10;
  gpu.multiProcessorCount = processors;
  gpu.maxThreadsPerMultiProcessor = threads;
  gpu.sharedMemPerBlockOptin = gpu.sharedMemPerMultiprocessor = shared_bytes;
  gpu.totalGlobalMem = memory_bytes;
  device_count = devices;
  // Unreadable, so that host code that touches device memory crashes, as it would on a GPU.
  first_address = mmap(NULL, ADDRESS_SPAN, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  next_address = first_address;
  return first_address != MAP_FAILED;
}

void null_log_to(const char *path) {
  if (event_log) fclose(event_log);
  event_log = path ? fopen(path, "w") : NULL;
}

int null_collective(const char *name) { return log_event("collective", name); }

// ---- Devices

int cudaGetDeviceCount(int *count) {
  *count = device_count;
  return 0;
}

int cudaGetDevice(int *device) {
  *device = current_device;
  return 0;
}

int cudaSetDevice(int device) {
  current_device = device;
  return 0;
}

int cudaGetDeviceProperties(struct cudaDeviceProp *properties) {
  *properties = gpu;
  return 0;
}

int cudaDriverGetVersion(int *version) {
  *version = CUDA_VERSION;
  return 0;
}

// The runtime and the driver number their attributes alike.
static int device_attribute(int attribute) {
  switch (attribute) {
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY: return MOST_THREADS;
    case cudaDevAttrMaxGridDimX: return MOST_GRID_X;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return MOST_GRID_YZ;
    case cudaDevAttrMaxSharedMemoryPerBlock: return DEFAULT_SHARED_BYTES;
    case cudaDevAttrWarpSize: return gpu.warpSize;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return REGISTER_FILE;
    case cudaDevAttrMultiProcessorCount: return gpu.multiProcessorCount;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return gpu.maxThreadsPerMultiProcessor;
    case cudaDevAttrComputeCapabilityMajor: return gpu.major;
    case cudaDevAttrComputeCapabilityMinor: return gpu.minor;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return gpu.sharedMemPerBlockOptin;
    default: return 1;
  }
}

int cudaDeviceGetAttribute(int *value, int attribute) {
  *value = device_attribute(attribute);
  return 0;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  *value = device_attribute(attribute);
  return 0;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
  *flags = 0;
  *active = 1;
  return 0;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
  *context = (CUcontext)&gpu;  // anything but NULL
  return 0;
}

CUresult cuCtxGetDevice(CUdevice *device) { return cudaGetDevice(device); }

int cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version, unsigned long long flags,
                                     int *missing) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (missing) *missing = !*function;
  return 0;
}

// ---- Memory

enum { MOST_BLOCKS = 1 << 16, BLOCK_ALIGNMENT = 2 << 20 };
static struct block {
  void *address;
  size_t size;
} blocks[MOST_BLOCKS];
static size_t block_count, used_bytes;

int cudaMalloc(void **address, size_t size) {
  if (used_bytes + size > gpu.totalGlobalMem || block_count == MOST_BLOCKS) return cudaErrorMemoryAllocation;
  *address = next_address;
  blocks[block_count++] = (struct block){next_address, size};
  next_address += (size + BLOCK_ALIGNMENT - 1) / BLOCK_ALIGNMENT * BLOCK_ALIGNMENT;
  used_bytes += size;
  return 0;
}

int cudaFree(void *address) {
  for (size_t i = 0; i < block_count; i++) {
    if (blocks[i].address == address) {
      used_bytes -= blocks[i].size;
      blocks[i] = blocks[--block_count];
      break;
    }
  }
  return 0;
}

int cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
  *total_bytes = gpu.totalGlobalMem;
  *free_bytes = gpu.totalGlobalMem - used_bytes;
  return 0;
}

int cudaHostAlloc(void **address, size_t size) { return posix_memalign(address, 4096, size); }

int cudaFreeHost(void *address) {
  free(address);
  return 0;
}

int cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *address) {
  enum cudaMemoryType type = on_device(address) ? cudaMemoryTypeDevice : cudaMemoryTypeUnregistered;
  *attributes = (struct cudaPointerAttributes){.type = type};
  return 0;
}

// Triton refuses CPU tensors by this.
CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address) {
  *(CUdeviceptr *)value = address;
  return !address || on_device((void *)address) ? 0 : CUDA_ERROR_INVALID_VALUE;
}

int cudaMemcpy(void *target, const void *source, size_t size) {
  if (!on_device(target)) memset(target, 0, size);
  return 0;
}

int cudaMemcpyAsync(void *target, const void *source, size_t size) { return cudaMemcpy(target, source, size); }

// ---- Streams and events

int cudaStreamCreateWithPriority(void **stream) { return new_handle(stream); }
int cudaEventCreateWithFlags(void **event) { return new_handle(event); }
int cudaStreamSynchronize(void) { return log_event("sync", "stream"); }
int cudaEventSynchronize(void) { return log_event("sync", "event"); }
int cudaDeviceSynchronize(void) { return log_event("sync", "device"); }

int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  *greatest = -3;
  return 0;
}

int cudaStreamIsCapturing(void *stream, int *status) {
  *status = cudaStreamCaptureStatusNone;
  return 0;
}

int cudaStreamGetCaptureInfo(void *stream, int *status) { return cudaStreamIsCapturing(stream, status); }

int cudaEventElapsedTime(float *milliseconds) {
  *milliseconds = 50;  // long, so that autotuning repeats little
  return 0;
}

// ---- Launches. A kernel's handle is its name.

static int launch(const char *kind, const char *name, dim3 grid) {
  if (!name) name = "an unnamed kernel";
  if (grid.y > MOST_GRID_YZ || grid.z > MOST_GRID_YZ) {
    fprintf(stderr, "note: a GPU would refuse the grid of %s as too large\n", name);
  }
  return log_event(kind, name);
}

// ---- torch's own kernels

enum { KERNEL_SLOTS = 1 << 18 };
static struct kernel {
  const void *function;
  const char *name;
} kernels[KERNEL_SLOTS];
static __thread dim3 pushed_grid, pushed_block;

static struct kernel *kernel_slot(const void *function) {
  size_t i = ((size_t)function >> 4) % KERNEL_SLOTS;
  while (kernels[i].function && kernels[i].function != function) i = (i + 1) % KERNEL_SLOTS;
  return &kernels[i];
}

void **__cudaRegisterFatBinary(void) {
  static void *binary;
  return &binary;
}

void __cudaRegisterFunction(void **binary, const void *function, const char *name) {
  *kernel_slot(function) = (struct kernel){function, name};
}

int __cudaGetKernel(const char **name, const void *function) {
  *name = kernel_slot(function)->name;
  return 0;
}

int __cudaPushCallConfiguration(dim3 grid, dim3 block) {
  pushed_grid = grid;
  pushed_block = block;
  return 0;
}

int __cudaPopCallConfiguration(dim3 *grid, dim3 *block) {
  *grid = pushed_grid;
  *block = pushed_block;
  return 0;
}

int __cudaLaunchKernel(const char *name, dim3 grid) { return launch("torch", name, grid); }

int cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *function) {
  return launch("torch", kernel_slot(function)->name, config->gridDim);
}

int cudaFuncGetAttributes(struct cudaFuncAttributes *attributes) {
  *attributes = (struct cudaFuncAttributes){.maxThreadsPerBlock = MOST_THREADS, .numRegs = KERNEL_REGISTERS};
  attributes->ptxVersion = attributes->binaryVersion = gpu.major * 10 + gpu.minor;
  return 0;
}

int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *active_blocks) {
  *active_blocks = 2;
  return 0;
}

// ---- Triton's kernels

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  *function = (CUfunction)strdup(name);
  return 0;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
  switch (attribute) {
    case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: *value = MOST_THREADS; break;
    case CU_FUNC_ATTRIBUTE_NUM_REGS: *value = KERNEL_REGISTERS; break;
    default: *value = 0;
  }
  return 0;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream, void **arguments,
                        void **extra) {
  return launch("triton", (char *)function, (dim3){grid_x, grid_y, grid_z});
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **arguments, void **extra) {
  return launch("triton", (char *)function, (dim3){config->gridDimX, config->gridDimY, config->gridDimZ});
}

// ---- cuBLAS and cuDNN

int cublasCreate_v2(void **handle) { return new_handle(handle); }
int cublasLtCreate(void **handle) { return new_handle(handle); }
int cudnnCreate(void **handle) { return new_handle(handle); }
int cudnnBackendCreateDescriptor(int type, void **descriptor) { return new_handle(descriptor); }

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d, void *preference,
                                   int wanted, void *results, int *found) {
  enum { RESULT_BYTES = 96 };
  memset(results, 0, RESULT_BYTES);
  *found = 1;
  return 0;
}

// Every graph has one engine, which needs no workspace.
int cudnnBackendGetAttribute(void *descriptor, int name, int type, int64_t wanted, int64_t *found, void *values) {
  enum { INT64 = 3, DESCRIPTOR = 15, INT32 = 23 };
  if (found) *found = type == DESCRIPTOR || type == INT64;
  if (values && wanted && type == INT64) *(int64_t *)values = 0;
  if (values && wanted && type == INT32) *(int32_t *)values = 0;
  return 0;
}

// ---- NCCL

int ncclCommInitRankConfig(void **communicator) { return new_handle(communicator); }

int ncclCommSplit(void *parent, int color, int key, void **communicator) {
  enum { NOT_A_MEMBER = -1 };
  *communicator = NULL;
  return color == NOT_A_MEMBER ? 0 : new_handle(communicator);
}

int ncclGetUniqueId(char *id) {
  enum { ID_BYTES = 128 };
  memset(id, 1, ID_BYTES);
  return 0;
}

int ncclCommGetAsyncError(void *communicator, int *error) {
  *error = 0;
  return 0;
}
